"""A run that is analysed in windows gives what it would as a whole."""

import json
import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commlens
from commlens.analysis.arrays import Groups, Runs, non_overlapping_duration
from commlens.analysis.windows.sums import SumAccumulator, quantiles, sketch
from support import fault_simulator
from support.cli import COMMLENS, commlens_cli, run
from support.results import differences
from support.simulator import Job, Slow, simulate, write

SLOW = (Slow(5, 0.08),)
MIXED = {"pp": 2, "dp": 2, "tp": 2, "experts": True, "microbatches": 2, "steps": 60, "slow": SLOW}
JOBS = {
    "marked steps": (Job(**MIXED), {}),
    "inferred steps": (Job(pp=2, dp=4, tp=2, steps=60, marks_steps=False, slow_tp_group=2), {}),
    "wrapped records": (Job(**MIXED), {"limit_bytes": 2**16}),
}


def bound(path):
    sketched = re.search(r"\.p\d\d$|slow_groups", path)
    return 2.1 / 512 if sketched else 1e-3 if re.search("straggler|slow_steps", path) else 1e-9


@pytest.mark.parametrize("name", JOBS)
def test_windows_give_the_whole_runs_report(writers, tmp_path, name):
    job, options = JOBS[name]
    write(simulate(job), writers, tmp_path, **options)
    whole, cut = commlens.load(tmp_path), commlens.load(tmp_path, lazy=True, window=1500)
    for by in ("site", "step"):
        one, other = whole.report(by).to_dict(), cut.report(by).to_dict()
        assert one.pop("windows") == 1 and other.pop("windows") >= 4
        assert one["stragglers"] or one["slow_groups"]
        assert differences(one, other, bound) == []
    assert cut.events.equals(whole.events)
    assert "Straggler: rank 5" in cut.page()[1] or not job.slow


@pytest.mark.parametrize("window", [None, 8000])
def test_a_late_replica_of_a_deep_pipeline_whose_hosts_have_their_own_clocks(
    writers, tmp_path, window
):
    job = Job(pp=8, dp=4, tp=8, slow=(Slow(3, 0.15),), max_offset_s=100, max_drift=2e-5)
    write(truth := simulate(job), writers, tmp_path)
    report = commlens.load(tmp_path, window=window).report()
    [straggler] = report.stragglers
    assert (straggler.rank, straggler.delay_s) == (3, pytest.approx(20 * 0.15, rel=0.06))
    assert report.slow_groups == ()
    assert max(abs(clock.offset_s - truth.offset_s(clock.rank)) for clock in report.clocks) < 1e-3


def test_windows_follow_clocks_that_are_hours_apart_and_drift(writers, tmp_path):
    job = Job(**MIXED, max_offset_s=10_000, max_drift=1e-4, ranks_per_host=2)
    write(truth := simulate(job), writers, tmp_path)
    report = commlens.load(tmp_path, lazy=True, window=1500).report()
    assert [each.rank for each in report.stragglers] == [5] and report.unused == {}
    for clock in report.clocks:
        assert clock.offset_s == pytest.approx(truth.offset_s(clock.rank), abs=1e-3)


@pytest.mark.parametrize("fault", [None, "hang", "reduce_op"])
def test_a_report_in_windows_warns_of_what_check_finds(writers, tmp_path, fault):
    outcome = fault_simulator.simulate(2, 4, 2, {3: fault} if fault else {}, faulty_step=60)
    fault_simulator.write(outcome, writers, tmp_path, lambda _: outcome.last_s + 60 * bool(fault))
    job = commlens.load(tmp_path, window=1000)
    assert job.report().windows >= 4 and bool(job.check().findings) == bool(fault)
    assert any("`commlens check`" in each for each in job.report().warnings) == bool(fault)


def test_a_mismatch_in_an_early_window_is_not_lost(writers, tmp_path):
    for rank in range(3):
        with writers.open(tmp_path, rank=rank, world_size=3) as writer:
            for seq in range(1, 1200):
                reduce_op = "max" if (rank, seq) == (1, 100) else "sum"
                writer.run(seq=seq, launch_ns=seq * 10_000, reduce_op=reduce_op)
    [warning] = commlens.load(tmp_path, window=1000).report().warnings
    assert "`commlens check` finds" in warning


def test_totals_cover_the_events_that_are_gone(writers, tmp_path):
    for rank in range(2):
        with writers.open(tmp_path, rank=rank, world_size=2, limit_bytes=2**16) as writer:
            for seq in range(1, 3001):
                error = "timed out" if seq == 7 else None
                writer.run(seq=seq, launch_ns=seq * 10_000, size_bytes=seq, error=error)
    report = commlens.load(tmp_path).report()
    [total] = report.totals
    assert report.dropped > 4000
    assert (total.count, total.events, total.failed) == (3000, 6000, 2)
    assert total.bytes == 3000 * 3001 / 2
    assert (total.duration_s, total.total_duration_s) == pytest.approx((1e-6, 2999e-6))
    assert re.search(
        r"The whole run.*\n.*\nall_reduce +default \(2\) +3,000",
        commlens_cli("report", tmp_path).stdout,
    )


def test_a_run_outlives_its_files_unless_it_is_lazy(writers, tmp_path):
    write(simulate(Job(steps=120)), writers, tmp_path)
    held, lazy = commlens.load(tmp_path), commlens.load(tmp_path, lazy=True)
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    assert held.report().events == 4 * 3 * 120
    with pytest.raises(commlens.InputError, match=r"rank-0.* changed while it was being read"):
        lazy.report()


def test_more_ranks_than_open_files(writers, tmp_path):
    write(simulate(Job(dp=128, steps=110)), writers, tmp_path)
    limited = ["prlimit", "--nofile=48", "--"]
    result = run(*limited, COMMLENS, "report", "--json", "--window=10000", tmp_path)
    assert json.loads(result.stdout)["events"] == 128 * 3 * 110


@settings(max_examples=60)
@given(st.lists(st.lists(st.floats(1e-9, 1e12), min_size=1, max_size=40), min_size=1, max_size=4))
def test_a_sketchs_quantiles_are_within_its_bound(windows):
    pile, shares = SumAccumulator(), [0, 0.01, 0.5, 0.9, 1]
    for values in windows:
        rows = np.zeros(len(values), np.int64)
        pile.add(sketch({"key": np.array([7])}, rows, np.array(values), exact=False))
    [found] = quantiles(pile.total(), pl.DataFrame({"key": [7], "row": [0]}), shares)
    assert found == pytest.approx(np.quantile(np.concatenate(windows), shares), rel=1.001 / 512)


KEYS = st.integers(-2, 2) | st.integers(-(2**63), 2**63 - 1)


@settings(max_examples=100)
@given(st.lists(st.tuples(KEYS, KEYS, KEYS), max_size=20), st.sampled_from([1, 10]))
def test_groups_are_numbered_in_the_order_of_their_keys(rows, repeats):
    rows = [row for row in rows for _ in range(repeats)]
    distinct = sorted(set(rows))
    for kind in (Groups, Runs):
        groups = kind.of(*np.array(rows, np.int64).reshape(-1, 3).T)
        assert groups.ids.tolist() == [distinct.index(row) for row in rows]
        assert groups.firsts.tolist() == [rows.index(row) for row in distinct]
        assert groups.sum(np.ones(len(rows))).tolist() == [rows.count(row) for row in distinct]


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(0, 30)), max_size=25))
def test_fresh_parts_add_up_to_the_union(intervals):
    lane, start, end = np.array(intervals, np.int64).reshape(-1, 3).T
    covered = {(each, at) for each, low, high in intervals for at in range(low, high)}
    assert non_overlapping_duration(lane, start * 1.0, end * 1.0).sum() == len(covered)
