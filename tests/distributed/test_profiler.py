"""What torch.profiler shows."""

import dataclasses
import json
import time

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import commlens
from support import profiler_races


def cpu_profile(**options):
    return profile(activities=[ProfilerActivity.CPU], record_shapes=True, **options)


def our_trace_events(profiler, path):
    profiler.export_chrome_trace(str(path))
    events = json.loads(path.read_text())["traceEvents"]
    ours = [event for event in events if event.get("name", "").startswith("commlens::")]
    return sorted(ours, key=lambda event: event["ts"])


def test_rows_have_backend_op_group_and_shapes(run_job):
    def job(rank):
        named, unnamed = dist.new_group(group_desc="experts"), dist.new_group()
        with cpu_profile() as profiler:
            for group in (None, unnamed, named):
                dist.all_reduce(torch.ones(2, 3), group=group)
            with dist._coalescing_manager():
                for _ in range(40):
                    dist.all_reduce(torch.ones(5))
            (dist.recv if rank else dist.send)(torch.ones(7), 1 - rank)
        averages = profiler.key_averages(group_by_input_shape=True)
        rows = [(row.key, row.input_shapes, row.count) for row in averages if "commlens" in row.key]
        return rows, profiler.key_averages().table()

    rows, table = run_job(job)[1]
    assert rows == [
        ("commlens::gloo:all_reduce [default]", [[2, 3]], 1),
        ("commlens::gloo:all_reduce [group_2]", [[2, 3]], 1),
        ("commlens::gloo:all_reduce [experts]", [[2, 3]], 1),
        ("commlens::gloo:all_reduce [default]", [[5]] * 40, 1),
        ("commlens::gloo:recv [default]", [[7]], 1),
    ]
    assert "commlens::gloo:all_reduce [experts]" in table


def test_the_trace_has_every_field_in_args(run_job, tmp_path):
    def job(rank):
        with cpu_profile() as profiler, commlens.region("eval"):
            commlens.step()
            dist.reduce(torch.ones(2, 3), 1)
            dist.all_to_all_single(torch.ones(2), torch.ones(2), [1, 1], [1, 1])
            if rank == 0:
                dist.irecv(torch.ones(2), tag=3).wait()
                with pytest.raises(RuntimeError):
                    dist.all_gather([torch.ones(1)], torch.ones(1))
            else:
                dist.send(torch.ones(2), 0, tag=3)
        return our_trace_events(profiler, tmp_path / f"{rank}.json"), commlens.events()

    traced, events = run_job(job)[0]
    assert [event.status for event in events] == ["ok", "ok", "ok", "failed"]
    for row, event in zip(traced, events, strict=True):
        fields = dataclasses.asdict(event)
        del fields["number"], fields["future_taken"], fields["host"], fields["unix_ns"]
        del fields["waited"], fields["dispatching"], fields["tracks_grad"], fields["world"]
        del fields["stack"], fields["user_site"], fields["thread"]  # the profiler has its own
        if event.status == "failed":
            del fields["seq"]  # the profiler had its copy before the number was given back
        shown = {name: str(row["args"].get(name, "")) for name in fields}
        assert shown == {
            name: "" if value is None else str(value) for name, value in fields.items()
        }


def test_names_cannot_break_the_traces_json(run_job, tmp_path):
    name = 'a"b\\c\n\x1b[31m größe'

    def job(rank):
        group = dist.new_group()
        with cpu_profile() as profiler, commlens.region(name + "\udcff"):
            group._set_group_desc(name)  # only now, or torch's own header breaks the file
            dist.barrier(group)
        return our_trace_events(profiler, tmp_path / "trace.json"), commlens.events()

    [([row], [event])] = run_job(job, 1)
    assert row["name"] == "commlens::gloo:barrier [a'b/c  [31m gr??e]"
    assert row["args"]["region"] == "a'b/c  [31m größe?"
    assert event.group == name


def test_stock_rows_are_unchanged_and_no_time_is_counted_twice(run_job):
    def job(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        with cpu_profile() as profiler:
            model(torch.ones(2, 8)).sum().backward()
            dist.reduce_scatter_tensor(torch.ones(2), torch.ones(4))
            dist.all_reduce(torch.ones(4).to_sparse())
            time.sleep(0.1 * rank)
            (dist.send if rank else dist.recv)(torch.ones(4), 1 - rank)
        stock = [event for event in profiler.events() if "commlens" not in event.name]
        parents = sorted((e.name, e.cpu_parent.name if e.cpu_parent else "") for e in stock)
        rows = [row for row in profiler.key_averages() if "commlens" in row.key]
        return parents, {row.key: (row.self_cpu_time_total, row.cpu_time_total) for row in rows}

    parents, ours = run_job(job)[0]
    assert (parents, {}) == run_job(job, 2, {"COMMLENS_DISABLE": 1})[0]
    assert len(ours) == 3
    assert all(self_us == 0 and total_us > 0 for self_us, total_us in ours.values())


@pytest.mark.parametrize("race", profiler_races.RACES)
def test_a_profiler_that_changes_state_with_ops_in_flight(run_job, race):
    def job(rank):
        profiler_races.leave_out_stock_rows()
        return race(rank), commlens.events()

    (profiles, events), _ = run_job(job)
    assert profiles == [
        [
            ("commlens::gloo:all_reduce [default]", "pending"),
            ("commlens::gloo:recv [default]", "pending"),
        ],
        [("commlens::gloo:barrier [default]", "ok")],
    ]
    assert [event.status for event in events] == ["ok"] * 3


def test_the_rows_can_be_left_out_while_the_recording_goes_on(run_job):
    def job(rank):
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            dist.all_reduce(torch.ones(1))
        names = [event.name for event in profiler.events()]
        return [name for name in names if name.endswith("gloo:all_reduce")], len(commlens.events())

    assert run_job(job, 2, {"COMMLENS_PROFILER_ROWS": 0}) == [(["gloo:all_reduce"], 1)] * 2
