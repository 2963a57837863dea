"""The history that the real writer keeps of a run, and the worlds that records are sorted into."""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commlens
from commlens.analysis.idle.spans import union
from commlens.commands import launchers
from commlens.readers.records.file import open_record
from commlens.readers.records.worlds import split_jobs

LIMIT_BYTES, FILLING_OPS = 2**18, 5000


def record_steps(writers, directory, lengths_s, ops_in=300):
    """Only the last steps have an op, as the others' would be gone anyway."""
    writer = writers.open(directory, limit_bytes=LIMIT_BYTES)
    ends_ns = (np.cumsum(lengths_s) * 1e9).astype(np.int64).tolist()
    for seq in range(FILLING_OPS):
        writer.run(seq=seq + 1)
    for step, end_ns in enumerate(ends_ns):
        if step >= len(ends_ns) - ops_in:
            writer.run(launch_ns=end_ns - 2000, seq=FILLING_OPS + step + 1, step=step)
        writer.step(step + 1, end_ns)
    assert writer.close().stat().st_size <= LIMIT_BYTES
    return commlens.load(directory).report().history


def test_a_million_steps_fit_with_their_costliest_incidents(writers, tmp_path):
    lengths_s = np.random.default_rng(0).normal(0.1, 0.001, 1_000_000)
    lengths_s[5_000::10_000] += 2
    lengths_s[30_000:30_200] += 0.05
    history = record_steps(writers, tmp_path, lengths_s)
    first = history.incidents[0]
    assert (history.steps, first.first_step, first.last_step) == (1_000_000, 30_000, 30_199)
    assert first.lost_s == pytest.approx(10, rel=0.02)
    stretches = history.step_times
    assert len(stretches) > 64 and (stretches[0].first_step, stretches[-1].last_step) == (
        1,
        999_999,
    )
    assert all(a.last_step + 1 == b.first_step for a, b in itertools.pairwise(stretches))
    whole_s = sum(each.step_s * (each.last_step + 1 - each.first_step) for each in stretches)
    assert whole_s == pytest.approx(lengths_s[1:].sum())


@settings(max_examples=15)
@given(st.integers(20, 4000), st.integers(1, 500), st.floats(1.5, 30), st.floats(0, 0.03))
def test_an_incident_is_found_wherever_it_lies(writers, first, count, times, jitter):
    lengths_s = np.random.default_rng(first).normal(1, jitter, 5000)
    lengths_s[first : first + count] += times
    with tempfile.TemporaryDirectory() as directory:
        [incident] = record_steps(writers, Path(directory), lengths_s).incidents
    assert (incident.first_step, incident.last_step) == (first, first + count - 1)
    assert incident.lost_s == pytest.approx(count * times, rel=0.1)


def test_a_new_pace_hides_no_later_incident(writers, tmp_path):
    lengths_s = np.repeat([0.1, 0.2], [1000, 9000])
    lengths_s[8000] += 30
    incidents = record_steps(writers, tmp_path, lengths_s).incidents
    assert [each.first_step for each in incidents] == [1000, 8000]


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=12))
def test_a_union_of_spans_covers_what_they_do_once(spans):
    joined = union(np.array(spans, np.int64).reshape(-1, 2)).tolist()
    covered = [time_ns for span in joined for time_ns in range(*span)]
    assert covered == sorted({time_ns for span in spans for time_ns in range(*span)})
    assert all(a[1] < b[0] for a, b in itertools.pairwise(joined))


def jobs_of(writers, directory, *worlds):
    """Each world is a name, its scheduler's job, and whether it ends before the next begins."""
    running = []
    for port, (name, scheduler_job, ends) in enumerate(worlds):
        identity = {"hardware_queues": 0, "scheduler_job": scheduler_job, "name": name}
        running.append(writers.open(directory, rendezvous=f"port {port}", **identity))
        time.sleep(0.001)
        for writer in running:
            writer.beat()
        if ends:
            running.pop().close()
    jobs = split_jobs(map(open_record, directory.iterdir()))
    return [[world.name for world in job.worlds] for job in jobs]


@pytest.mark.parametrize(
    ("worlds", "jobs"),
    [
        ([("a", "7", False), ("b", "7", False), ("b", "7", False)], [["a", "b", "b#2"]]),
        ([("a", "7", False), ("b", "8", False)], [["a"], ["b"]]),
        ([("a", "", False), ("b", "", False)], [["a"], ["b"]]),
        ([("a", "7", True), ("b", "7", False)], [["a"], ["b"]]),
        ([("a", "7", False), ("b", "7", True), ("b", "7", False)], [["a", "b"], ["a", "b"]]),
        ([("", "7", False), ("", "7", False)], [["world"], ["world"]]),
    ],
)
def test_which_worlds_are_one_job(writers, tmp_path, worlds, jobs):
    assert jobs_of(writers, tmp_path, *worlds) == jobs


def test_the_way_out_is_for_the_launcher_that_was_seen():
    assert "runtime_env" in launchers.way_out({"python", "ray"})
    assert "ssh doesn't pass" in launchers.way_out({"deepspeed", "pdsh"})
    assert launchers.way_out({"ray", "raylet"}) is launchers.way_out({"python"}) is None
