"""The events of traces leave memory as they are read, and give the same results from there."""

import errno
import gc
import pickle
import sys
import tempfile
import tracemalloc

import numpy as np
import pytest

import commlens
from commlens.readers import spool
from commlens.readers.sources import read_tables
from commlens.readers.traces import cycle
from commlens.workers import Processes
from support import traces


def write(directory, ranks, steps):
    """Each rank has two traces, whose kernels name no group, so all ranks must be compared."""
    for rank in range(ranks):
        for first in (0, steps):
            rows = traces.training_rows(rank, range(first, first + steps), old=True, size=ranks)
            traces.save(directory / f"rank-{rank}.{first}.json", traces.trace(rows, rank, ranks))
    return directory


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(spool, "_HELD_BYTES", 1)
    monkeypatch.setattr(spool, "_BATCH_EVENTS", 70)
    monkeypatch.setattr(cycle, "_PACKED_EVENTS", 30)


def test_the_results_are_the_same_from_disk(tmp_path, request):
    whole = commlens.load(write(tmp_path, ranks=3, steps=40))
    request.getfixturevalue("small_parts")
    parts = commlens.load(tmp_path)
    assert (
        parts.events.equals(whole.events) and parts.events["seq"].to_list() == [*range(1, 81)] * 3
    )
    assert repr(parts.report()) == repr(whole.report()) and parts.report().stragglers[0].rank == 1
    assert len(read_tables([tmp_path]).calls) == 3
    assert pickle.loads(pickle.dumps(parts._tables)).events().equals(parts._tables.events())


def test_a_part_has_only_the_events_that_were_asked_for(tmp_path, small_parts):
    tables = read_tables([write(tmp_path, ranks=3, steps=40)])
    batches = [each.launches for each in tables.in_batches(50)]
    assert max(map(len, batches)) <= 50
    assert [row for each in batches for row in each.rows()] == tables.launches.rows()
    sent = pickle.dumps(tables.store.excerpt(np.array([0, 10, 0]), np.array([0, 13, 0])))
    assert pickle.loads(sent)().columns["seq"].values.tolist() == [11, 12, 13] and len(sent) < 2000


def test_more_ranks_add_their_steps_to_the_memory_but_not_their_events(tmp_path, small_parts):
    def peak_bytes(ranks):
        for rank in range(ranks):
            rows = traces.training_rows(rank, range(100), old=True, size=ranks)
            ops = [row for row in rows if not row["name"].startswith("ProfilerStep")]
            traces.save(tmp_path / f"rank-{rank}.json", traces.trace(ops, rank, ranks))
        read_tables([tmp_path / "rank-0.json"])  # for its imports
        gc.collect()
        tracemalloc.start()
        try:
            assert read_tables([tmp_path]).event_count == 100 * ranks
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # An event that is held as an object takes over 1,000 bytes.
    few = peak_bytes(2)
    assert peak_bytes(8) - few < 200 * 100 * 6


def test_a_full_disk_is_named(tmp_path, small_parts, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(commlens.InputError, match=r"No space left on device.*set TMPDIR"):
        commlens.load(write(tmp_path, ranks=2, steps=2))


def test_a_command_reads_in_forks_which_call_no_polars(tmp_path):
    whole = read_tables([write(tmp_path, ranks=2, steps=3)])
    (tmp_path / "rank-2.json").write_text('{"traceEvents": [')
    forked = read_tables([tmp_path], workers=Processes())
    assert forked.events().equals(whole.events()) and "truncated" in forked.warnings[0]

    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_globals["__name__"].partition(".")[0]))
    try:
        cycle.read_cycle((False, None), tmp_path / "rank-0.0.json")
    finally:
        sys.setprofile(None)
    assert "numpy" in called and "polars" not in called
