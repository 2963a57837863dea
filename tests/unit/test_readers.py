"""A new format is one reader, a new backend is one row, and all readers say the same things."""

import json
import re
import shutil

import numpy as np
import pytest

import commlens
from commlens.backends import BACKENDS, known_backend
from commlens.readers import common, sources
from commlens.readers.protocol import Reader
from commlens.record import layout
from commlens.tables.job import Advice, Tables
from commlens.tables.process import Process
from commlens.tables.store import FrameStore
from commlens.tables.traits import TRAITS
from support import cli, traces


class ToyReader(Reader):
    """Reads a heading, and then a line for each event with its rank, op and number."""

    name = "toy file"

    def recognise(self, file):
        return file.start.startswith(b"TOY\n")

    def read(self, paths, request):
        by_rank = {}
        for rank, op, seq in map(str.split, paths[0].read_text().splitlines()[1:]):
            at_ns = int(seq) * 10**6
            event = common.EventBuilder(
                op=op, backend="gloo", origin="toy", rank=int(rank), seq=int(seq), launch_ns=at_ns
            )
            event.group_id, event.group, event.group_size = "0", "default", 3
            event.start_ns, event.end_ns, event.timing = at_ns, at_ns + 1000, "future"
            by_rank.setdefault(event.rank, []).append(event)
        launches, calls = common.frames_of(by_rank)
        return Tables(
            store=FrameStore(launches, list(by_rank)),
            calls=calls.with_columns(times_exact=False),
            processes=tuple(Process(rank, "node", "shared", dropped=1) for rank in by_rank),
            world_size=3,
            members={"0": (range(3),)},
            warnings=tuple(request.warnings),
            advice=Advice(buffer_setting="TOY_BUFFER"),
        )


def test_a_new_format_is_one_reader_and_one_row(tmp_path, monkeypatch):
    lines = [f"{rank} all_reduce {seq}" for rank in range(3) for seq in (1, 2)]
    lines[-1] = "2 broadcast 2"
    (tmp_path / "job.toy").write_text("\n".join(["TOY", *lines]))
    with pytest.raises(commlens.InputError, match="holds no commlens record"):
        commlens.load(tmp_path)

    monkeypatch.setattr(sources, "READERS", (ToyReader(), *sources.READERS))
    run = commlens.load(tmp_path)
    [finding] = run.check().findings
    assert (finding.kind, finding.ranks) == ("mismatch", (2,))
    report = run.report()
    assert {row.op for row in report.ops} == {"all_reduce", "broadcast"}
    assert any("TOY_BUFFER" in warning for warning in report.warnings)
    # What a reader says of itself stands, and the other traits are filled in.
    calls = sources.read_tables([tmp_path]).calls
    assert calls.select("times_exact", "waits_seen").unique().rows() == [(False, True)]


def test_a_new_backend_is_one_row(tmp_path):
    rows = [
        traces.row("c10d::allreduce_", "cpu_op", 10, 20),
        traces.row("toy:all_reduce", "user_annotation", 15, 500, tid=2),
    ]
    path = traces.save(tmp_path / "trace.json", traces.trace(rows, size=1))
    assert sources.read_tables([path]).event_count == 0

    done = cli.python(f"""
        import json
        from commlens import backends
        backends.BACKENDS += (backends.Backend("toy", exact_recv_size=True),)
        from commlens.readers.sources import read_tables
        tables = read_tables([{str(path)!r}])
        names = "op", "backend", "device", "timing", "is_engine_kernel", "exact_recv_size"
        print(json.dumps(tables.events(names).rows()))
    """)
    assert json.loads(done.stdout) == [["all_reduce", "toy", "cpu", "future", False, True]]


def test_the_recorder_has_the_same_backends():
    table = (cli.ROOT / "csrc/hook/backend_table.h").read_text()
    rows = re.findall(r'^ *\{"([\w-]+)\*?", +c10::k(\w+),', table, re.MULTILINE)
    assert {(known_backend(name).name, device != "CPU") for name, device in rows} == {
        (backend.name, backend.on_gpu) for backend in BACKENDS
    }


def _kernel_trace(directory, kernel, **arguments):
    rows = traces.launch(10, kernel, 20, 100, 1, stream=7, **arguments)
    return traces.save(directory / "trace.json", traces.trace(rows, size=1))


def _dump(directory, **more):
    entries = [traces.entry(0, "all_reduce", 1, state="completed", **more)]
    return traces.save(directory / "rank-0.json", traces.dump(entries))


@pytest.mark.parametrize(
    ("make", "true_traits"),
    [
        (lambda _: cli.ROOT / "tests/fixtures/format-2", {"times_exact", "waits_seen"}),
        (_dump, {"waits_seen", "exact_recv_size"}),
        (
            lambda directory: _kernel_trace(directory, "ncclDevKernel_AllReduce_Sum_f32_RING_LL"),
            {"times_exact", "exact_recv_size"},
        ),
        (
            lambda directory: _kernel_trace(directory, "vllm::cross_device_reduce_1stage"),
            {"times_exact", "is_engine_kernel"},
        ),
    ],
    ids=["record", "dump", "trace", "engine"],
)
def test_an_input_says_what_it_knows_and_so_does_its_export(tmp_path, make, true_traits):
    tables = sources.read_tables([make(tmp_path)])
    events = tables.events()
    assert set(events.columns).isdisjoint(TRAITS)
    events.write_parquet(tmp_path / "export.parquet")
    for calls in tables.calls, sources.read_tables([tmp_path / "export.parquet"]).calls:
        assert calls.select(TRAITS).unique().rows() == [tuple(t in true_traits for t in TRAITS)]


@pytest.mark.parametrize(
    ("name", "description", "label"),
    [
        ("0", "default_pg", "default"),
        ("3", "mesh_tp", "mesh_tp"),
        ("3", "undefined", "group_3"),
        ("0123456789abcdef", "default_pg:split:0", "group_01234567"),
        ("3", "default_pg:shrunk", "group_3"),
    ],
)
def test_all_formats_give_a_group_the_same_label(tmp_path, name, description, label):
    described = traces.metadata("allreduce", 4, 4, "[0]", 1, name)
    described["Process Group Description"] = description
    trace = _kernel_trace(tmp_path, "ncclDevKernel_AllReduce", **described)
    dump = _dump(tmp_path, process_group=(name, description))
    for path in trace, dump:
        assert commlens.load(path).events["group"].to_list() == [label]

    prefix = f"[rank0]:[E] [PG ID 1 PG GUID {name}({description}) Rank 0]"
    (log := tmp_path / "job.log").write_text(
        "[rank0]:[E] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, "
        "OpType=ALLREDUCE, NumelIn=4, NumelOut=4, Timeout(ms)=600000) ran for 600001 milliseconds "
        f"before timing out.\n{prefix} Exception (either an error or timeout) detected by watchdog "
        "at work: 5, last enqueued NCCL work: 5, last completed NCCL work: 4.\n[rank1]: hello\n"
    )
    assert commlens.load(log).check().findings[0].group == label


@pytest.mark.parametrize("is_blank", [False, True])
def test_the_second_copy_of_a_record_of_format_1_is_read(tmp_path, is_blank):
    records = shutil.copytree(cli.ROOT / "tests/fixtures/format-1", tmp_path / "records")
    expected = commlens.load(records).events
    original = next(records.glob("rank-1.*"))
    copy = np.fromfile(original, np.uint8)
    copy[: layout.HEADER.itemsize].view(layout.HEADER)["copy_round"] = 2
    copy.tofile(f"{original}{layout.MIRROR_SUFFIX}")
    if is_blank:  # as when its host went down before anything was flushed
        original.write_bytes(bytes(len(copy)))
    tables = sources.read_tables([records])
    assert tables.events().equals(expected)
    assert tables.warnings == ()


def test_an_export_is_known_by_its_keys_in_any_order(tmp_path):
    run = commlens.load(cli.ROOT / "tests/fixtures/format-2")
    run.events.select(run.events.columns[::-1]).write_ndjson(tmp_path / "reordered.jsonl")
    (tmp_path / "nested.json").write_text(json.dumps({"rank": 0, "ops": [{"group_id": "0"}]}))
    read_back = commlens.load(tmp_path)
    assert read_back.events.equals(run.events) and not read_back.warnings


def test_an_export_that_was_retyped_is_read_and_one_that_was_reshaped_is_named(tmp_path):
    events = commlens.load(cli.ROOT / "tests/fixtures/format-2").events
    rows = events.to_dicts()
    retyped = [each | {"backend": "GLOO ", "op": each["op"].title()} for each in rows]
    (path := tmp_path / "events.jsonl").write_text("\n".join(map(json.dumps, retyped)))
    assert commlens.load(path).events.equals(events)
    for text in json.dumps(rows), json.dumps(rows[0], indent=2, sort_keys=True):
        path.write_text(text)
        with pytest.raises(commlens.InputError, match="one event on each line"):
            commlens.load(path)
