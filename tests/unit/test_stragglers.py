"""Who is named, on simulated jobs."""

import dataclasses
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commlens
from commlens.views.terminal import report_text
from support.cli import commlens_cli
from support.simulator import ACTIVATION_BYTES, BUCKET_BYTES, BUCKETS, Job, Slow, simulate, write

SHAPES = {
    "ddp": Job(dp=4),
    "two ranks": Job(dp=2),
    "mesh": Job(dp=2, tp=2),
    "pipeline": Job(pp=4, dp=1, microbatches=4),
    "experts": Job(dp=4, experts=True),
    "all": Job(pp=2, dp=2, tp=2, experts=True, microbatches=4),
}
SKEWED = {"max_offset_s": 5, "max_drift": 100e-6, "ranks_per_host": 1}


@pytest.fixture(scope="module")
def report_of(writers):
    def report_of(job, by="op", **changes):
        with tempfile.TemporaryDirectory() as directory:
            write(simulate(dataclasses.replace(job, **changes)), writers, Path(directory))
            return commlens.load(directory).report(by)

    return report_of


def named(report):
    return [straggler.rank for straggler in report.stragglers]


@pytest.mark.parametrize("marks_steps", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_only_the_slow_rank_is_named_with_its_delay(report_of, shape, marks_steps):
    job = SHAPES[shape]
    slow = (Slow(1, 0.05, spread=True),)
    report = report_of(job, slow=slow, marks_steps=marks_steps, **SKEWED)
    [straggler] = report.stragglers
    assert straggler.rank == 1
    assert straggler.delay_s / len(straggler.steps) == pytest.approx(0.05, rel=0.1)
    assert straggler.expected_step_s == pytest.approx(simulate(job).step_s, rel=0.05)
    assert (report.steps.count, report.steps.source) == (
        20,
        "marked" if marks_steps else "inferred",
    )
    true_step_s = simulate(dataclasses.replace(job, slow=slow)).step_s
    assert report.steps.mean_s == pytest.approx(true_step_s, rel=0.02)


def test_the_line_is_the_one_that_the_rank_was_late_for(report_of):
    [straggler] = report_of(SHAPES["mesh"], slow=(Slow(3, 0.05),)).stragglers
    assert (straggler.site, straggler.group, straggler.estimated) == ("train.py:20", "tp", False)


def test_one_delay_across_many_buckets_counts_once(report_of):
    [straggler] = report_of(SHAPES["ddp"], slow=(Slow(2, 0.2, range(1, 20)),)).stragglers
    assert (straggler.delay_s, straggler.estimated) == (pytest.approx(19 * 0.2, rel=0.02), True)


def test_a_delay_that_the_bubble_hides_names_nobody(report_of):
    assert named(report_of(SHAPES["pipeline"], slow=(Slow(3, 0.02),))) == []


@settings(max_examples=15)
@given(st.sampled_from(list(SHAPES)), st.integers(0, 10**6), st.booleans())
def test_a_balanced_job_names_nobody_and_its_clocks_are_recovered(writers, shape, seed, marks):
    truth = simulate(dataclasses.replace(SHAPES[shape], seed=seed, marks_steps=marks, **SKEWED))
    with tempfile.TemporaryDirectory() as directory:
        write(truth, writers, Path(directory))
        report = commlens.load(directory).report()
    assert (report.stragglers, report.slow_groups, report.unused, report.warnings) == (
        (),
        (),
        {},
        (),
    )
    assert report_text(report).startswith("No rank holds the job up.")
    for clock in report.clocks:  # also of ranks that share no group with rank 0
        assert clock.error_s < 0.01
        assert clock.offset_s == pytest.approx(truth.offset_s(clock.rank), abs=clock.error_s + 1e-4)
    steps = report.steps
    assert steps.wait_s <= steps.blocked_s + 1e-9
    assert steps.blocked_s + steps.overlapped_s + steps.idle_s == pytest.approx(
        steps.mean_s, rel=0.01
    )


def test_drift_is_recovered_within_its_error(writers, tmp_path):
    truth = simulate(Job(dp=3, compute_s=10, jitter=1e-5, **SKEWED))
    write(truth, writers, tmp_path)
    for clock in commlens.load(tmp_path).report().clocks:
        true_ppm = (truth.drifts[clock.rank] - truth.drifts[0]) * 1e6
        assert clock.drift_error_ppm < 20
        assert clock.drift_ppm == pytest.approx(true_ppm, abs=clock.drift_error_ppm)


def test_a_rank_that_is_always_late_is_not_taken_for_a_clock_that_is_off(writers, tmp_path):
    for rank in range(2):
        with writers.open(tmp_path, rank=rank, world_size=2, boot_id=str(rank)) as writer:
            for seq in range(10):
                start_ns = (7000 * rank + 100 * seq + 50 * rank) * 10**6
                writer.run(seq=seq, launch_ns=start_ns, duration_ns=(51 - 50 * rank) * 10**6)
    report = commlens.load(tmp_path).report()
    assert (report.clocks[0].offset_s, report.clocks[0].error_s) == pytest.approx(
        (7, 0.051), abs=1e-3
    )
    assert [(each.rank, round(each.delay_s, 2)) for each in report.stragglers] == [(1, 0.5)]


def test_clocks_that_contradict_each_other_are_null(writers, tmp_path):
    for rank, starts_s in enumerate([(0, 1, 2, 3), (0, 1, 2.5, 3)]):
        with writers.open(tmp_path, rank=rank, world_size=2, boot_id=str(rank)) as writer:
            for seq, start_s in enumerate(starts_s):
                writer.run(seq=seq, launch_ns=int(start_s * 1e9))
    report = commlens.load(tmp_path).report()
    assert (report.clocks[0].offset_s, report.ops[0].wait_s) == (None, None)
    assert (report.unused, report.judged_steps) == ({"clock_unknown": 8}, 0)
    assert "The clock of rank 1 can't be aligned" in report.warnings[0]


def test_a_rank_that_is_slow_for_a_while(report_of):
    report = report_of(Job(steps=100), slow=(Slow(3, 0.03, range(40, 61)),))
    assert [(each.rank, each.steps) for each in report.stragglers] == [(3, tuple(range(40, 61)))]
    assert "a step in steps 40-60, before all_reduce at train.py:40" in report_text(report)


@pytest.mark.parametrize("size", [4, 32])
def test_another_rank_in_each_step(report_of, size):
    slow = tuple(Slow(step % size, 0.05, range(step, step + 1)) for step in range(1, 20))
    report = report_of(Job(dp=size), slow=slow)
    assert [(each.step, each.rank) for each in report.slow_steps] == [
        (n, n % size) for n in range(1, 20)
    ]
    assert report_text(report).startswith("A different rank holds the job up from step to step")


def test_the_slower_of_two_is_named_and_the_step_without_it_still_has_the_other(report_of):
    report = report_of(Job(dp=8), slow=(Slow(1, 0.05), Slow(6, 0.03)))
    assert named(report) == [1]
    assert report.stragglers[0].expected_step_s == pytest.approx(0.13, rel=0.05)


def test_a_slow_group_is_not_a_late_rank(report_of):
    report = report_of(Job(dp=4, tp=2), slow_tp_group=4)
    assert (named(report), [slow.ranks for slow in report.slow_groups]) == ([], [(4, 5)])
    assert "is slow between ranks 4-5 (tp)" in report_text(report)


def test_records_that_wrapped_at_different_points(writers, tmp_path):
    truth = simulate(Job(dp=2, tp=2, steps=400))
    for name, limit_bytes in (("whole", 2**20), ("short", 2**16), ("longer", 2**17)):
        (tmp_path / name).mkdir()
        write(truth, writers, tmp_path / name, limit_bytes=limit_bytes)
    folders = ["whole", "short", "whole", "longer"]
    files = [next((tmp_path / name).glob(f"rank-{rank}.*")) for rank, name in enumerate(folders)]
    report = commlens.load(*files).report()
    assert (named(report), 100 < report.judged_steps < 160) == ([], True)
    assert "ranks are compared where all have a record" in report.warnings[-1]


def test_those_who_waited_for_a_missing_rank_are_not_blamed(writers, tmp_path):
    write(simulate(Job(dp=2, tp=2, slow=(Slow(0, 0.05),))), writers, tmp_path)
    next(tmp_path.glob("rank-0.*")).unlink()
    report = commlens.load(tmp_path).report()
    assert (named(report), report.steps.wait_s) == ([], None)
    assert report.unused["peers_missing"] > 0 and "no usable record of rank 0" in report.warnings[0]
    assert "No rank holds" not in report_text(report)


def test_a_job_that_repeats_nothing_has_no_steps(writers, tmp_path):
    for rank in range(2):
        with writers.open(tmp_path, rank=rank, world_size=2) as writer:
            for seq, op in enumerate(["barrier", "broadcast", "all_reduce"]):
                late_ns = 10**9 * (op == "all_reduce")
                start_ns = 2000 * seq + late_ns * rank
                writer.run(op, seq=seq, launch_ns=start_ns, duration_ns=1000 + late_ns * (1 - rank))
    report = commlens.load(tmp_path).report()
    assert report.steps is None
    assert report_text(report).startswith("Rank 1 holds the job up: 1 s in all, before all_reduce")


def test_an_op_is_in_one_inferred_step_even_if_a_rank_starts_it_early(writers, tmp_path):
    for rank in range(2):
        with writers.open(tmp_path, rank=rank, world_size=2) as writer:
            for seq in range(10):
                early_ns = 200 * rank * (seq % 2)
                writer.run(
                    seq=seq,
                    launch_ns=1000 * seq + 200 - early_ns,
                    duration_ns=900 - 200 * rank + early_ns,
                )
    assert [row.count for row in commlens.load(tmp_path).report("step").breakdown] == [1] * 10


def test_traffic_between_stages(report_of):
    flows = report_of(Job(pp=3, dp=1, microbatches=2, steps=5)).traffic
    pairs = [(0, 1), (1, 0), (1, 2), (2, 1)]
    assert [dataclasses.astuple(flow) for flow in flows] == [
        (*pair, 10 * ACTIVATION_BYTES) for pair in pairs
    ]


def test_breakdowns(report_of):
    job = Job(dp=2, tp=2, slow=(Slow(0, 0.1, range(7, 8)),))
    by = {key: report_of(job, key) for key in ("group", "site", "region", "step")}
    groups = {row.key: row for row in by["group"].breakdown}
    assert groups["dp"].count == 2 * 20 * BUCKETS
    assert groups["dp"].bytes == pytest.approx(20 * BUCKETS * BUCKET_BYTES, rel=1e-3)
    assert {row.key for row in by["site"].breakdown} == {f"train.py:{n}" for n in (20, 30, 40)}
    assert max(by["step"].breakdown[1:], key=lambda row: row.wait_s).key == 7
    totals_s = [sum(row.blocked_s for row in report.breakdown) for report in by.values()]
    assert totals_s == pytest.approx([totals_s[0]] * 4)
    assert "These are the 12 longest of 20" in report_text(by["step"])


def test_a_thousand_ranks_stay_on_one_screen(report_of):
    slow = tuple(Slow(rank, 0.05) for rank in range(8, 1000, 100))
    report = report_of(Job(dp=125, tp=8, layers=1, steps=5, max_offset_s=1), slow=slow)
    assert named(report) and set(named(report)) <= {each.rank for each in slow}
    assert len(report_text(report).splitlines()) <= 24


def test_diff_says_what_changed_and_can_fail(writers, tmp_path):
    for name, slow in (("a", ()), ("b", (Slow(2, 0.05),))):
        (tmp_path / name).mkdir()
        write(simulate(Job(slow=slow)), writers, tmp_path / name)
    paths = tmp_path / "a", tmp_path / "b"

    text = commlens_cli("diff", *paths).stdout
    assert text.startswith("A step takes 15") and "Newly late: rank 2." in text
    result = json.loads(commlens_cli("diff", *paths, "--threshold", 10, "--json", status=1).stdout)
    assert (result["regressed"], result["stragglers_after"]) == (True, [2])
    assert result["time_s"]["percent"] == pytest.approx(48, abs=3)
    assert "within the threshold" in commlens_cli("diff", *paths[::-1], "--threshold", 10).stdout
    assert "does not exist" in commlens_cli("diff", paths[0], tmp_path / "c", status=2).stderr
