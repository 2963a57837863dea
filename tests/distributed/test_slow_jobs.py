"""Ordinary slow jobs on Gloo, none of which marks its steps."""

import json
from functools import partial

import pytest

import commlens
from commlens.views.changes import diff_text
from commlens.views.terminal import report_text
from support import slow_jobs
from support.cli import commlens_cli
from support.slow_jobs import CASES, DELAY_S, STEPS, WORK_S, Layers

pytestmark = pytest.mark.timed


@pytest.fixture
def slowed(report_of):
    """The report of a case, once its steps and its slowdown have been found right."""

    def slowed(name, **options):
        case = CASES[name]
        report = report_of(partial(case.job, cause=True, **options), case.size)
        # Whether a transfer on loopback is worth a remark depends on the machine.
        found = [
            each
            for each in report.slowdowns
            if (each.kind == "communication") == (case.kind == "communication")
        ]
        text = report_text(report)
        assert [(each.kind, each.ranks) for each in found[:1]] == [(case.kind, case.ranks)], text
        assert {each.rank for each in report.stragglers} == set(case.ranks), text
        assert (report.steps.count, report.replay_error < 0.02) == (case.steps, True), text
        return report, found[0]

    return slowed


@pytest.mark.parametrize("stepping", [True, False], ids=["optimizer", "inferred"])
def test_equal_buckets_are_not_steps(slowed, stepping):
    report, slowdown = slowed("slow_loader", stepping=stepping)
    assert report.steps.source == ("optimizer" if stepping else "inferred")
    assert slowdown.cost_s == pytest.approx(DELAY_S, rel=0.15)
    assert slowdown.expected_step_s == pytest.approx(report.steps.mean_s - slowdown.cost_s)


@pytest.mark.parametrize("broadcasts", [20, 290])
def test_the_broadcasts_of_a_start_up_are_not_steps(slowed, broadcasts):
    slowed("long_start_up", broadcasts=broadcasts)


def test_evaluation_lies_between_steps(slowed):
    report, _ = slowed("evaluation")
    assert {4, 9, 14} <= set(report.steps.between_after)
    assert report.steps.between_s * (STEPS - report.steps.warmup) >= 3 * 2 * WORK_S
    assert "lies between steps" in report_text(report)


def test_a_checkpoint_is_a_pause_and_not_the_step(slowed):
    _, slowdown = slowed("checkpoint")
    assert {10, 20, 30, 40} <= set(slowdown.steps)


def test_the_warm_up_is_left_out(slowed):
    report, _ = slowed("sharded_with_warm_up")
    assert report.steps.warmup >= 2
    assert report.steps.mean_s == pytest.approx(report.steps.median_s, rel=0.1)


def test_ranks_that_are_slow_together_are_one_finding(slowed):
    _, slowdown = slowed("slow_host")
    assert slowdown.cost_s == pytest.approx(WORK_S / 2, rel=0.25)


def test_a_heavy_last_stage(slowed):
    report, slowdown = slowed("heavy_last_stage")
    assert "the last pipeline stage, on rank 2, has" in slowdown.summary
    assert report.balanced_step_s < 0.9 * report.steps.mean_s


@pytest.mark.parametrize("name", ["uneven_lengths", "moving_pauses", "collections"])
def test_no_rank_is_named_for_what_moves_from_rank_to_rank(slowed, name):
    report, _ = slowed(name)
    assert report.balanced_step_s < 0.9 * report.steps.mean_s


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("accumulation", "the same buckets are reduced 4 times per step"),
        ("tiny_ops", "1,000 small ops per step"),
        ("waiting_at_once", "async_op=True"),
    ],
)
def test_communication_that_could_be_saved(slowed, name, said):
    report, slowdown = slowed(name)
    assert said in report_text(report) and "slow_jobs.py:" in slowdown.site


@pytest.mark.smoke
def test_diff_fails_a_slowdown_that_evaluation_batches_would_hide(record):
    before, after = (record(partial(slow_jobs.evaluation, cause=cause)) for cause in (False, True))
    done = commlens_cli("diff", before, after, "--threshold", 5, "--json", status=1)
    diff = json.loads(done.stdout)
    assert diff["median_s"]["after"] - diff["median_s"]["before"] == pytest.approx(DELAY_S, 0.2)
    assert [(each["kind"], each["ranks"]) for each in diff["slowdowns_came"]] == [("rank", [1])]
    assert not diff["step_changed"]


def test_diff_of_the_same_samples_in_larger_steps(record):
    job = partial(slow_jobs.accumulation, cause=False, width=64)
    before, after = (
        commlens.load(record(partial(job, microbatches=count, steps=32 // count)))
        for count in (1, 4)
    )
    diff = before.diff(after, 50)
    assert (diff.step_changed, diff.threshold_on, diff.regressed) == (True, "microbatch_s", False)
    assert (diff.microbatches.after, diff.time_s.percent > 100) == (4, True)
    assert "The step itself changed: its microbatches went from 1 to 4" in diff_text(diff)


def test_diff_of_two_bucket_sizes_has_totals_and_no_start_up(record):
    def job(rank, bucket_mb):
        slow_jobs.train(layers=Layers(seconds=0.02), steps=10, bucket_mb=bucket_mb)

    before, after = (commlens.load(record(partial(job, bucket_mb=mb))) for mb in (0.015, 25))
    diff = before.diff(after)
    [total] = diff.op_totals
    assert (total.op, total.count.before, total.count.after) == ("all_reduce", 4, 1)
    assert (total.bytes.percent, diff.step_changed) == (0, False)
