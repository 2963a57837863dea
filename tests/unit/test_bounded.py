"""What is done to a long run in parts gives what it would as a whole."""

import contextlib
import gc
import io
import json
import tempfile
import weakref
from collections import Counter

import polars as pl
import pytest

import commlens
from commlens.analysis import event_table
from commlens.analysis.windows import digest
from commlens.readers.records import reader
from commlens.readers.sources import read_tables
from commlens.record import image
from commlens.views import exports
from commlens.views.perfetto import write_perfetto
from commlens.workers import InTurn, Processes, Threads
from commlens.workloads import plan
from support.drawn_faults import KINDS, check_drawn
from support.native import on_this_host
from support.simulator import Job, simulate, write


@pytest.fixture
def small_parts(monkeypatch):
    for name, events in {"WHOLE": 0, "_SLICE": 100, "_NEWEST": 100}.items():
        monkeypatch.setattr(digest, f"{name}_EVENTS", events)
    monkeypatch.setattr(digest, "_LEAST_OF_RANK", 8)


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_a_digest_has_the_same_findings(writers, request, kind):
    def found():
        findings = check_drawn(writers, kind, seed=5)[0]
        return [(each.kind, each.field, each.ranks, each.seq, each.waiting) for each in findings]

    whole = found()
    request.getfixturevalue("small_parts")
    assert found() == whole and bool(whole) == bool(kind)


def test_a_mismatch_is_found_however_far_apart_its_ends_are(writers, tmp_path, small_parts):
    for rank, place in enumerate([10, 2500]):
        with writers.open(tmp_path, rank=rank, world_size=2) as writer:
            for seq in range(1, 3000):
                writer.run(seq=seq, launch_ns=10_000 * seq)
                if seq == place:
                    fields = {"peer": 1 - rank, "dtype": ["float32", "int32"][rank], "seq": 1}
                    writer.run(["send", "recv"][rank], launch_ns=10_000 * seq + 2000, **fields)
    check = commlens.load(tmp_path, lazy=True).check()
    assert ([each.field for each in check.findings], check.events) == (["dtype"], 6000)


@pytest.fixture(scope="module")
def records(writers, tmp_path_factory):
    job = Job(pp=2, dp=2, tp=2, microbatches=2, steps=40, ranks_per_host=4, max_offset_s=50)
    write(simulate(job), writers, directory := tmp_path_factory.mktemp("records"))
    return directory


def test_tables_are_exported_in_batches(records, monkeypatch):
    monkeypatch.setattr(exports, "_READ_EVENTS", 250)
    exports.write_parquet(read_tables([records], workers=Threads()), file := io.BytesIO())
    assert pl.read_parquet(file.getvalue()).equals(commlens.load(records).events)


def test_worker_processes_read_the_same(records):
    assert (
        read_tables([records], workers=Processes()).events().equals(commlens.load(records).events)
    )


@pytest.fixture
def running(writers, tmp_path, monkeypatch):
    """Two ranks that are alive, with full records, whose events are too many to be held."""
    monkeypatch.setattr(reader, "_MOST_LIVE_EVENTS", 1000)
    monkeypatch.setattr(image, "_PART_CELLS", 200)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    identity = {"world_size": 2, "limit_bytes": 2**16, **on_this_host(alive=True)}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(writers.open(tmp_path, rank=rank, **identity)) for rank in range(2)
        ]
        for writer in ranks:
            writer.flood(0, 3000)
        yield ranks


def test_a_running_job_is_read_from_copies_that_hold_still(running, tmp_path):
    tickets = [writer.begin(seq=3001, launch_ns=10**9) for writer in running]
    held, copied = read_tables([tmp_path]), read_tables([tmp_path], workers=Threads())
    for writer, ticket in zip(running, tickets, strict=True):
        writer.end(ticket, 2 * 10**9)
        writer.flood(4000, 3000)
    events = copied.events()
    assert events.equals(held.events()) and copied.processes == held.processes
    assert events["status"].eq("pending").sum() == 2 and not copied.warnings

    # The events are in those files alone, which go when the run does.
    copies = list(tmp_path.glob("scratch/*/*"))
    assert len(copies) == 2
    copies[0].write_bytes(b"")
    with pytest.raises(commlens.InputError, match="changed while"):
        copied.store.frame()
    del copied
    gc.collect()
    assert not any((tmp_path / "scratch").iterdir())


def test_a_copy_drops_the_events_that_are_overwritten_meanwhile(running, tmp_path, monkeypatch):
    before, agreed = read_tables([running[0].path]).events(), image._agreed

    def flooded(*arguments):
        running[0].flood(3000, 300)
        monkeypatch.setattr(image, "_agreed", agreed)
        return agreed(*arguments)

    monkeypatch.setattr(image, "_agreed", flooded)
    tables = read_tables([tmp_path], workers=InTurn())
    events = tables.events().head(tables.store.index[0].events)
    assert 0 < len(events) < len(before) and not tables.warnings
    assert events.equals(before.filter(pl.col("number").is_in(events["number"].implode())))


def test_a_running_job_that_can_not_be_copied_gets_an_error(running, tmp_path):
    (tmp_path / "scratch").rmdir()
    with pytest.raises(commlens.InputError, match="set TMPDIR"):
        commlens.load(tmp_path, lazy=True)


def test_a_timeline_in_windows_has_every_slice_and_arrow_once(records, monkeypatch):
    def timeline():
        windows = event_table.EventTables(read_tables([records], workers=Threads()))
        write_perfetto(windows, windows.clocks, file := io.BytesIO())
        return json.loads(file.getvalue())["traceEvents"], len(windows.analysis.windows)

    whole, _ = timeline()
    monkeypatch.setattr(event_table, "_WINDOW_EVENTS", 700)
    parts, windows = timeline()
    counts = [Counter(row.get("cat") for row in rows) for rows in (whole, parts)]
    assert windows > 5 and all(counts[0][name] == counts[1][name] for name in ("op", "message"))
    assert counts[1]["late rank"] == pytest.approx(counts[0]["late rank"], rel=0.05)
    ops = [pl.DataFrame([row for row in rows if row.get("cat") == "op"]) for rows in (whole, parts)]
    assert (ops[0]["ts"].sort() - ops[1]["ts"].sort()).abs().max() < 2000
    gap_us = pl.col("ts") - (pl.col("ts") + pl.col("dur")).shift().over("tid")
    assert ops[1].sort("ts").select(gap_us.min()).item() > -0.01
    assert max(Counter(row["id"] for row in parts if "id" in row).values()) == 2


def test_an_exported_part_is_freed_without_the_garbage_collector(records):
    some = next(read_tables([records], workers=Threads()).in_batches(100))
    alive = weakref.ref(some)
    gc.disable()
    try:
        assert len(some.events()) > 0
        del some
        assert alive() is None
    finally:
        gc.enable()


def test_a_replay_of_some_steps_is_planned_from_their_windows(records, monkeypatch):
    def planned():
        made = plan.make_plan(
            read_tables([records], workers=Threads()), None, range(20, 23), reuse=True
        )
        return made.operations, made.steps, [len(script.actions) for script in made.scripts]

    whole = planned()
    monkeypatch.setattr(plan, "WHOLE_EVENTS", 0)
    monkeypatch.setattr(event_table, "_WINDOW_EVENTS", 700)
    assert planned() == whole and whole[1] == 3
