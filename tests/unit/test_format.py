"""What the C++ writer is given is what the Python reader finds."""

import itertools
import json
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import commlens
from commlens.readers.records.file import open_record, read_record
from commlens.record.events import events_of
from support.cli import ROOT

SMALLEST = 2**16
HOURS_39 = 2**47

names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=80)
shapes = st.lists(st.integers(0, 2**63 - 1), max_size=12)
ops = st.fixed_dictionaries(
    {
        "op": st.sampled_from(["all_reduce", "broadcast", "send"]),
        "group": names,
        "site": names,
        "shape": shapes,
        "size_bytes": st.integers(0, 2**63 - 1),
        "launch_ns": st.integers(0, 2**62),
        "duration_ns": st.integers(0, HOURS_39 - 1),
        "seq": st.integers(0, 2**32 - 1),
        "async_op": st.booleans(),
        "error": st.none() | names,
    }
)


def as_given(event):
    return {
        "op": event.op,
        "group": event.group,
        "site": event.site,
        "shape": event.input_shapes[0],
        "size_bytes": event.bytes,
        "launch_ns": event.launch_ns,
        "duration_ns": event.end_ns - event.launch_ns,
        "seq": event.seq,
        "async_op": event.async_op,
        "error": event.error,
    }


def written(writers, write, **options):
    with tempfile.TemporaryDirectory() as directory:
        with writers.open(Path(directory), **options) as writer:
            write(writer)
        assert writer.path.stat().st_size <= options.get("limit_bytes", 2**20)
        return read_record(open_record(writer.path))


@given(st.lists(ops, max_size=20))
def test_events_come_back_as_they_were_given(writers, given_ops):
    record = written(writers, lambda writer: [writer.run(**op) for op in given_ops])
    assert [as_given(event) for event in events_of(record)] == given_ops
    assert (record.dropped, record.damaged) == (0, 0)


@given(st.lists(ops, min_size=1, max_size=5), st.integers(1200, 2500), st.booleans())
def test_a_full_record_keeps_the_newest_and_counts_the_rest(writers, pattern, count, new_shapes):
    given_ops = [
        op | {"shape": [index, *op["shape"]]} if new_shapes else op
        for index, op in zip(range(count), itertools.cycle(pattern))
    ]
    record = written(
        writers, lambda writer: [writer.run(**op) for op in given_ops], limit_bytes=SMALLEST
    )
    assert len(record) >= 50
    assert (record.dropped, record.damaged) == (count - len(record), 0)
    assert [as_given(event) for event in events_of(record)] == given_ops[-len(record) :]


@given(st.sets(st.integers(0, 2999), max_size=40), st.randoms())
def test_pending_ops_outlive_the_wrap_and_end_in_any_order(writers, held, random):
    def write(writer):
        tickets = []
        for index in range(3000):
            ticket = writer.begin(launch_ns=index, shape=[index if index in held else 0])
            tickets.append((index, ticket)) if index in held else writer.end(ticket, index + 1)
        random.shuffle(tickets)
        for index, ticket in tickets:
            writer.end(ticket, index + 7)

    events = events_of(written(writers, write, limit_bytes=SMALLEST))
    late = [event for event in events if event.end_ns == event.launch_ns + 7]
    assert [event.input_shapes for event in late] == [[[index]] for index in sorted(held)]


@given(st.integers(HOURS_39, 1000 * HOURS_39 - 1))
def test_a_duration_beyond_39_hours_keeps_its_microseconds(writers, duration_ns):
    [event] = events_of(written(writers, lambda writer: writer.run(duration_ns=duration_ns)))
    assert event.end_ns == duration_ns // 1000 * 1000


@given(st.lists(st.integers(0, 2**20), min_size=1, max_size=200, unique=True))
def test_members_come_back_in_order(writers, members):
    [group] = written(writers, lambda writer: writer.run(members=members)).groups
    assert list(itertools.chain(*group.member_runs)) == members


@given(st.lists(st.none() | st.integers(0, 2**62), max_size=30))
def test_step_ends_come_back(writers, ends_ns):
    known = {step: end_ns for step, end_ns in enumerate(ends_ns) if end_ns is not None}
    record = written(writers, lambda writer: [writer.step(n + 1, ns) for n, ns in known.items()])
    assert dict(zip(record.steps.tolist(), record.step_ends_ns.tolist(), strict=True)) == known


@given(st.lists(st.tuples(names, st.integers(0, 2**62), st.integers(0, 2**62)), max_size=30))
def test_ranges_come_back(writers, ranges):
    record = written(writers, lambda writer: [writer.range(*each) for each in ranges])
    found = record.ranges[["name", "start_ns", "end_ns"]].tolist()
    assert [(record.range_names[name], *times) for name, *times in found] == ranges


@given(st.lists(names, min_size=1, max_size=5), st.integers(1200, 2500), st.booleans())
def test_a_full_record_keeps_the_names_of_its_newest_ranges(writers, pattern, count, new_names):
    given_names = [pattern[n % len(pattern)] + str(n) * new_names for n in range(count)]

    def write(writer):
        for index, name in enumerate(given_names):
            writer.range(name, index, index + 1)
            writer.run(launch_ns=index)

    record = written(writers, write, limit_bytes=SMALLEST)
    found = [record.range_names[name] for name in record.ranges["name"].tolist()]
    assert len(found) >= 50 and found == given_names[-len(found) :]


def test_a_reader_never_sees_half_an_event_of_a_record_that_is_wrapping(writers, tmp_path):
    writer = writers.open(tmp_path, limit_bytes=SMALLEST)
    done = threading.Event()

    def write():
        first = 0
        while not done.is_set():
            writer.flood(first, 20_000)
            first += 20_000

    thread = threading.Thread(target=write)
    thread.start()
    try:
        newest = set()
        while len(newest) < 100:
            events = events_of(read_record(open_record(writer.path)))
            for event in events:
                index = event.number
                assert (event.launch_ns, event.seq, event.bytes) == (index, index, index)
                assert event.end_ns == (None if event.status == "pending" else 2 * index)
                assert event.error in (None, str(index))
            newest.update(event.number for event in events[-1:])
    finally:
        done.set()
        thread.join()
        writer.close()


def opened_whole(version):
    fixture = ROOT / f"tests/fixtures/format-{version}"
    expected = [json.loads(line) for line in (fixture / "events.jsonl").read_text().splitlines()]
    run = commlens.load(fixture)
    assert run.warnings == ()
    assert run.events.select(list(expected[0])).to_dicts() == expected
    return run


@pytest.mark.smoke
def test_format_version_1_still_opens():
    run = opened_whole(1)
    assert run.report().steps.count == 2
    new = run.events.select("user_site", "stack", "purpose", "module", "thread")
    assert new.null_count().row(0) == (len(new),) * 5 and run.check(stacks=True).stacks is None
    stalled = run.progress.filter(direction="recv").select("rank", "peer", "steps_done")
    assert stalled.rows() == [(0, 1, 2), (1, 0, 2)]


@pytest.mark.smoke
def test_format_version_2_still_opens():
    run = opened_whole(2)
    report = run.report()
    assert (report.steps.count, report.steps.source, report.steps.microbatches) == (
        6,
        "optimizer",
        2,
    )
    assert report.slowdowns[0].ranks == (1,)
    assert report.slowdowns[0].causes[0].function == "__getitem__"
    assert report.steps.estimated and run.phases.is_empty()
    assert run.events["waited"].is_null().all() and run.events["tracks_grad"].is_null().all()
    set_up = read_record(
        open_record(next((ROOT / "tests/fixtures/format-2").glob("rank-1.*")))
    ).set_up
    assert (set_up.last.op, len(set_up.groups)) == ("destroy_process_group", 1)
    assert len(run.ranges.filter(name="augment", rank=1)) == 12


@pytest.mark.smoke
def test_format_version_3_still_opens():
    """Of DDP on the emulated GPU."""
    run = opened_whole(3)
    report = run.report()
    assert (report.slowdowns[0].ranks, report.steps.estimated) == ((1,), False)
    assert any(each.endswith("CUDA graphs") for each in report.warnings)
    backward = run.phases.filter(rank=1, phase="backward")
    assert len(backward) == 6 and (backward["device_end_ns"] > backward["end_ns"]).any()
    assert run.optimizer_steps["updated_bytes"].to_list() == [288] * 12
