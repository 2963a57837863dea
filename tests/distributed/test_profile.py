"""`commlens.profile`, its tools and its registry."""

import contextlib
import json
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import commlens
from support import cli


@commlens.region("work")
def work():
    tensor = torch.ones(4)
    dist.all_reduce(tensor)


def names_in(path):
    return [row.get("name") for row in json.loads(path.read_text())["traceEvents"]]


@pytest.mark.smoke
def test_each_rank_writes_each_cycle_and_the_report_reads_them(run_job, tmp_path):
    def job(rank):
        handed = []
        options = {
            "wait": 1,
            "warmup": 1,
            "active": 3,
            "repeat": 2,
            "on_trace_ready": handed.append,
        }
        with commlens.profile(tmp_path, tools=["torch", "line"], **options) as profile:
            for _ in range(12):
                with commlens.region('a "step"'):  # which outlasts each cycle
                    work()
                    profile.step()
                commlens.step()
        assert handed == profile.traces
        return handed

    for rank, traces in enumerate(run_job(job, 2)):
        assert [(t.tool, t.rank, t.cycle) for t in traces] == [
            (tool, rank, cycle) for cycle in range(2) for tool in ("torch", "line")
        ]
        assert all(trace.path.name.startswith(f"rank-{rank}.") for trace in traces)
        assert names_in(traces[0].path).count("work") == 3
        [line] = [x for x in traces[1].path.read_text().splitlines() if "dist.all_reduce" in x]
        assert line.split()[1] == "3"  # hits
    run = commlens.load(tmp_path)
    assert run.events.filter(rank=1)["step"].to_list() == [2, 3, 4, 7, 8, 9]
    report = run.report()
    assert (report.steps.count, report.ops[0].count, report.warnings, report.unused) == (
        6,
        6,
        (),
        {},
    )


def test_as_a_decorator_on_chosen_ranks_and_never_twice_at_once(run_job, tmp_path):
    def job(rank):
        @commlens.profile(tmp_path / "outer", ranks=[1], active=2, activities=["cpu"])
        def train():
            with commlens.profile(tmp_path / "inner", ranks=[1]):
                for _ in range(4):
                    work()
                    commlens.step()
            return "trained"

        results = [train(), train()]
        with torch.profiler.profile() as theirs, commlens.profile(tmp_path / "beside", ["torch"]):
            work()
        return results, [row.key for row in theirs.key_averages()]

    for results, their_rows in run_job(job, 2):
        assert results == ["trained"] * 2
        assert "commlens::gloo:all_reduce [default]" in their_rows and "work" not in their_rows
    traces = list((tmp_path / "outer").iterdir())
    assert [path.name[:7] for path in traces] == ["rank-1."] * 2
    assert [names_in(path).count("work") for path in traces] == [2, 2]
    assert not (tmp_path / "inner").exists()
    assert {path.suffix for path in (tmp_path / "beside").iterdir()} == {".commlens"}


def test_without_steps_the_block_is_profiled_whole(run_job, tmp_path):
    def job(rank):
        with commlens.profile(tmp_path):
            for _ in range(5):
                work()
                dist.barrier()

    run_job(job, 2)
    steps = commlens.load(tmp_path).report().steps
    assert (steps.count, steps.source) == (5, "inferred")


class Diary(commlens.Tool):
    def __init__(self, entries, breaks=None):
        for name in ("setup", "warm_up", "start", "step", "stop", "finish"):

            def note(*_, name=name):
                entries.append(name)
                if name == breaks:
                    raise OSError("no space")

            setattr(self, name, note)


@pytest.mark.parametrize(
    ("steps", "breaks", "expected"),
    [
        (4, None, "setup warm_up start step stop finish"),
        (1, None, "setup warm_up start stop finish"),
        (0, None, "setup warm_up finish"),
        (4, "start", "setup warm_up start finish"),
    ],
)
def test_a_tool_is_set_up_and_finished_once_whatever_happens(
    run_job, tmp_path, steps, breaks, expected
):
    def job(rank):
        commlens.register("tools", "diary", Diary)
        entries = []
        options = {"diary": {"entries": entries, "breaks": breaks}}
        profile = commlens.profile(
            tmp_path, ["diary", "torch"], warmup=1, active=2, options=options
        )

        @profile
        def train():
            for _ in range(steps):
                profile.step()
            raise KeyError

        with pytest.raises(KeyError):
            train()
        assert not torch.autograd._profiler_enabled()
        return " ".join(entries), len(profile.traces)

    assert run_job(job, 1) == [(expected, min(steps, 1))]


def test_another_package_adds_a_tool_an_activity_and_a_handler_that_run_at_exit(
    hook_built, tmp_path
):
    (info := tmp_path / "extra-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
    points = {
        "tools": "notes = extra:Notes",
        "activities": "host = extra:host",
        "handlers": "upload = extra:upload",
    }
    (info / "entry_points.txt").write_text(
        "".join(f"[commlens.{k}]\n{v}\n" for k, v in points.items())
    )
    extra = """
        import commlens, torch
        class Notes(commlens.Tool):
            def setup(self, activities): print(*activities)
            def finish(self): print("finished")
        def host(): return torch.profiler.ProfilerActivity.CPU
        def upload(trace): print("uploaded", trace.tool, trace.path.exists())
    """
    cli.write_script(tmp_path / "extra.py", extra)
    source = """
        import commlens
        options = {"activities": ["host"], "on_trace_ready": "upload"}
        commlens.profile("out", ["notes", "torch"], **options).__enter__()
    """
    lines = cli.python(source, cwd=tmp_path).stdout.splitlines()
    assert lines == ["ProfilerActivity.CPU", "uploaded torch True", "finished"]


def test_the_registry_gives_a_name_to_one_of_many_threads():
    winners, start = [], threading.Barrier(8)

    def claim(handler):
        start.wait()
        with contextlib.suppress(ValueError):
            commlens.register("handlers", "contested", handler)
            winners.append(handler)

    threads = [threading.Thread(target=claim, args=[lambda _: None]) for _ in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(winners) == 1
    with pytest.raises(ValueError, match="'tourch' is not among the tools: line, nvtx, torch"):
        commlens.profile(tools=["tourch"]).__enter__()


def test_nvtx_ranges_are_made_only_while_it_is_active(run_job, tmp_path):
    def job(rank):
        calls = []
        torch.cuda.nvtx.range_start = lambda name: calls.append(f"+{name}") or name
        torch.cuda.nvtx.range_end = lambda name: calls.append(f"-{name}")
        with commlens.profile(tmp_path, ["nvtx"], wait=1, active=1) as profile:
            for _ in range(3):
                work()
                profile.step()
        assert "line_profiler" not in sys.modules
        return calls[2:]

    assert run_job(job, 1) == [["+ProfilerStep#1", "+work", "-work", "-ProfilerStep#1"]]
    assert (
        commlens.load(tmp_path).report().ops[0].count == 3
    )  # from the record, as there is no trace
