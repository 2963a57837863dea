"""What is found to slow a job down, on simulated jobs."""

import dataclasses
import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commlens
from commlens.views.terminal import report_text
from support.cli import commlens_cli, shared_data
from support.drawn_jobs import draw_job, is_right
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
PRODUCTION = [
    ("slow-worker", "rank", (0,), 46.6, 23.5),
    ("slow-stage", "stage", (6, 7), 2.21, 1.84),
]


@pytest.fixture(scope="module")
def report_of(writers):
    def report_of(job, by="op", **changes):
        with tempfile.TemporaryDirectory() as directory:
            write(simulate(dataclasses.replace(job, **changes)), writers, Path(directory))
            return commlens.load(directory).report(by)

    return report_of


def named(report):
    return sorted(straggler.rank for straggler in report.stragglers)


def found(report):
    """But for a pipeline's bubble, which is no fault. test_budget.py has that."""
    return [(each.kind, each.ranks) for each in report.slowdowns if each.kind != "bubble"]


@pytest.mark.parametrize("marks_steps", [True, False])
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != "pipeline"])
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


@pytest.mark.parametrize("dp", [1, 2])
def test_a_heavy_stage_gains_what_evening_it_out_would(report_of, dp):
    job = Job(pp=4, dp=dp, microbatches=8)
    report = report_of(job, stage_work=(0.8, 0.8, 0.8, 1.6), **SKEWED)
    assert found(report) == [("stage", tuple(range(3 * dp, 4 * dp)))]
    assert report.balanced_step_s == pytest.approx(simulate(job).step_s, rel=0.03)
    assert "the last pipeline stage, on rank" in report_text(report)
    assert "has 2 times the compute of the others" in report_text(report)


def test_a_slow_host_is_one_finding(report_of):
    job = Job(dp=32)
    report = report_of(job, slow=tuple(Slow(rank, 0.05, spread=True) for rank in range(8, 16)))
    [slowdown] = report.slowdowns
    assert (slowdown.ranks, slowdown.hosts) == (tuple(range(8, 16)), ("host-1",))
    assert slowdown.expected_step_s == pytest.approx(simulate(job).step_s, rel=0.03)
    assert slowdown.message.startswith("Straggler: ranks 8-15 (all of host-1) are 5")


def test_uneven_lengths_name_no_rank(report_of):
    job = Job(dp=64, lengths=0.3, steps=30)
    report = report_of(job)
    assert (found(report), report.stragglers) == ([("imbalance", ())], ())
    evened_s = simulate(dataclasses.replace(job, evened=True)).step_s
    assert report.balanced_step_s == pytest.approx(evened_s, rel=0.05)


@pytest.mark.parametrize("every", [2, 5])
@pytest.mark.parametrize("marks_steps", [True, False])
def test_a_regular_pause_is_neither_a_slow_rank_nor_the_step(report_of, every, marks_steps):
    steps = range(3, 40, every)
    job = Job(dp=2, tp=2, steps=40, marks_steps=marks_steps)
    report = report_of(job, pauses=(Slow(0, 0.2, steps),))
    assert (found(report), report.steps.count) == ([("pause", (0,))], 40)
    assert report.slowdowns[0].steps == tuple(steps)


@pytest.mark.parametrize("seed", [seed for seed in range(24) if seed % 3 < 2])
def test_drawn_jobs_with_one_fault_or_none(report_of, seed):
    """Of two faults one can hide the other. benchmarks/slowdowns.py counts how often."""
    job, faults = draw_job(seed, max_size=16)
    report = report_of(job)
    assert is_right(report.slowdowns, faults), (found(report), faults)
    assert (report.steps.count, report.replay_error < 0.02) == (job.steps, True)


def test_a_job_that_gets_slower_says_from_which_step(report_of):
    slow = tuple(Slow(rank, 0.03, range(25, 40)) for rank in range(4))
    report = report_of(Job(steps=40), slow=slow)
    assert (report.slowdowns, report.steps.slower_from.step) == ((), 25)
    assert "\nThe job is slower from step 25 on" in report_text(report)


@pytest.mark.parametrize(("name", "kind", "ranks", "step_s", "balanced_s"), PRODUCTION)
def test_production_jobs_get_their_published_answers(name, kind, ranks, step_s, balanced_s):
    report = commlens.load(shared_data(f"production/{name}")).report()
    assert (found(report), named(report)) == ([(kind, ranks)], list(ranks))
    assert report.steps.mean_s == pytest.approx(step_s, rel=0.01) and report.replay_error < 0.02
    assert report.balanced_step_s == pytest.approx(balanced_s, rel=0.06)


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
    assert "\nThere is no straggler.\n" in report_text(report)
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
    [straggler] = report.stragglers
    assert (straggler.rank, straggler.delay_s) == (1, pytest.approx(0.05 * report.judged_steps))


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
    assert re.search(r"Straggler: rank 3 is .*, in steps 40-60\. ", report_text(report))


@pytest.mark.parametrize("size", [4, 32])
def test_another_rank_in_each_step(report_of, size):
    slow = tuple(Slow(step % size, 0.05, range(step, step + 1)) for step in range(1, 20))
    report = report_of(Job(dp=size), slow=slow)
    assert [(each.step, each.rank) for each in report.slow_steps] == [
        (n, n % size) for n in range(1, 20)
    ]
    assert (found(report), report.stragglers) == ([("pause", ())], ())
    assert report.slowdowns[0].cost_s == pytest.approx(0.05, rel=0.1)


def test_two_slow_ranks_are_one_finding_as_mending_one_gains_little(report_of):
    report = report_of(Job(dp=8), slow=(Slow(1, 0.05), Slow(6, 0.03)))
    assert found(report) == [("rank", (1, 6))]
    assert [each.delay_s / 19 for each in report.stragglers] == pytest.approx([0.05, 0.03], 0.05)
    assert report.balanced_step_s == pytest.approx(simulate(Job(dp=8)).step_s, rel=0.03)


def test_a_slow_group_is_not_a_late_rank(report_of):
    report = report_of(Job(dp=4, tp=2), slow_tp_group=4)
    assert (named(report), [slow.ranks for slow in report.slow_groups]) == ([], [(4, 5)])
    assert re.search(r"on tp takes .* between ranks 4-5, and .* elsewhere", report_text(report))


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
    assert "no straggler" not in report_text(report)


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.sampled_from(["absent", "wrapped", "clocks"]), st.data())
def test_poor_records_give_a_weaker_statement_and_never_a_wrong_one(writers, seed, harm, data):
    job, faults = draw_job(seed - seed % 3 + data.draw(st.integers(0, 1)), max_size=16)
    if harm == "clocks":
        job = dataclasses.replace(job, max_offset_s=10_000, max_drift=1e-3)
    harmed = data.draw(st.integers(0, job.size - 1))
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as short:
        write(truth := simulate(job), writers, Path(whole))
        if harm != "clocks":
            next(Path(whole).glob(f"rank-{harmed}.*")).unlink()
        if harm == "wrapped":
            write(truth, writers, Path(short), limit_bytes=2**16)
            shutil.move(next(Path(short).glob(f"rank-{harmed}.*")), whole)
        report = commlens.load(whole).report()
    for kind, ranks in found(report):
        if kind != "communication":
            [fault] = faults
            assert set(ranks) <= set(fault.ranks) and (kind == fault.kind or report.doubt)
    if faults or harm == "absent":
        assert "no straggler" not in report_text(report)


def test_a_job_that_repeats_nothing_has_no_steps(writers, tmp_path):
    for rank in range(2):
        with writers.open(tmp_path, rank=rank, world_size=2) as writer:
            for seq, op in enumerate(["barrier", "broadcast", "all_reduce"]):
                late_ns = 10**9 * (op == "all_reduce")
                start_ns = 2000 * seq + late_ns * rank
                writer.run(op, seq=seq, launch_ns=start_ns, duration_ns=1000 + late_ns * (1 - rank))
    report = commlens.load(tmp_path).report()
    assert report.steps is None
    assert report_text(report).startswith("Straggler: rank 1 is 1 s late for all_reduce")
    assert "There may be more: no steps were found" in report_text(report)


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
    assert found(report) == [("rank", tuple(each.rank for each in slow))]
    assert len(report_text(report).splitlines()) <= 24


def test_diff_says_what_changed_and_can_fail(writers, tmp_path):
    for name, slow in (("a", ()), ("b", (Slow(2, 0.05),))):
        (tmp_path / name).mkdir()
        write(simulate(Job(slow=slow)), writers, tmp_path / name)
    paths = tmp_path / "a", tmp_path / "b"

    text = commlens_cli("diff", *paths).stdout
    assert text.startswith("Step time is 15") and "New in B: Straggler: rank 2 is" in text
    result = json.loads(commlens_cli("diff", *paths, "--threshold", 10, "--json", status=1).stdout)
    assert (result["regressed"], result["stragglers_after"]) == (True, [2])
    assert ([each["ranks"] for each in result["slowdowns_came"]], result["slowdowns_went"]) == (
        [[2]],
        [],
    )
    assert result["time_s"]["percent"] == pytest.approx(48, abs=3)
    assert "within the threshold" in commlens_cli("diff", *paths[::-1], "--threshold", 10).stdout
    assert "does not exist" in commlens_cli("diff", paths[0], tmp_path / "c", status=2).stderr


def test_a_loader_that_is_slow_on_a_lone_stage_is_not_shared_out(report_of):
    job = SHAPES["pipeline"]
    report = report_of(job, slow=(Slow(2, 0.15),))
    assert found(report) == [("stage", (2,))]
    assert report.balanced_step_s == pytest.approx(simulate(job).step_s, rel=0.03)
