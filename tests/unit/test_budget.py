"""The budget, gains that add up and what-ifs, on simulated jobs and real traces."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commlens
from commlens.analysis.whatif.advice import ADVICE
from commlens.views.terminal import report_text
from support import advised_jobs
from support.cli import commlens_cli, shared_data
from support.drawn_jobs import draw_job
from support.planted_budgets import found_in
from support.simulator import ACTIVATION_BYTES, BYTES_PER_S, Job, Slow, simulate, write

PIPELINE = Job(pp=4, dp=2, microbatches=4, jitter=0.001)


@pytest.fixture
def recorded(writers, tmp_path):
    def recorded(job, name="job"):
        (tmp_path / name).mkdir()
        write(simulate(job), writers, tmp_path / name)
        return tmp_path / name

    return recorded


@settings(max_examples=12)
@given(st.integers(0, 10**6))
def test_a_budget_has_the_jobs_compute_and_its_gains_add_up(writers, seed):
    job, faults = draw_job(seed, max_size=8)
    with tempfile.TemporaryDirectory() as directory:
        write(truth := simulate(job), writers, Path(directory))
        report = commlens.load(directory).report()
    step_s = report.steps.mean_s
    for budget in (report.budget, *(stage.budget for stage in report.stage_budgets)):
        assert sum(each.time_s for each in budget) == pytest.approx(step_s)
        assert all(0 < each.share == pytest.approx(each.time_s / step_s) for each in budget)
    assert len(report.stage_budgets) == job.pp * (job.pp > 1)
    assert sum(each.gain_s for each in report.slowdowns) == pytest.approx(
        step_s - report.best_step_s, abs=1e-9
    )
    if not faults:
        assert step_s == pytest.approx(truth.step_s, rel=0.01)
        assert found_in(report)["other"] == pytest.approx(job.compute_s, rel=0.02)


def test_a_bubble_is_told_from_waiting_for_a_heavy_stage(recorded):
    even = found_in(commlens.load(recorded(PIPELINE)).report())
    assert even["bubble"] == pytest.approx(0.1 * 3 / 4, rel=0.02) and even["waiting"] < 0.003
    heavy = replace(PIPELINE, stage_work=(0.8, 0.8, 0.8, 1.6))
    report = commlens.load(recorded(heavy, "heavy")).report()
    assert (report.pipeline, report.steps.microbatches) == ("4 microbatches on 4 stages", 4)
    waiting_s = [found_in(stage)["waiting"] for stage in report.stage_budgets]
    assert waiting_s[:3] == pytest.approx([simulate(heavy).step_s - 0.08 - 0.075] * 3, abs=0.005)
    assert (waiting_s[3] < 0.003, report.stage_budgets[3].ranks) == (True, (6, 7))


def test_each_group_has_its_own_transfers_and_waiting(recorded):
    job = Job(dp=2, tp=2, jitter=0.001, transfer_factor=20, slow=(Slow(0, 0.04),))
    parts = found_in(commlens.load(recorded(job)).report())
    # Each of two layers has an all-reduce in both passes. One rank of four waits for rank 0 there.
    assert parts["communication", "tp"] == pytest.approx(80 * ACTIVATION_BYTES / BYTES_PER_S, 0.15)
    assert parts["waiting", "tp"] == pytest.approx(0.04 / 4, rel=0.1)
    assert parts["waiting", "dp"] == pytest.approx(0.04 / 2, rel=0.1)


def test_slowdowns_that_hide_each_other_add_up_on_64_ranks(recorded):
    job = Job(dp=8, tp=8, layers=1, jitter=0.005)
    slowed = replace(job, slow=(Slow(5, 0.06, spread=True),), slow_tp_group=40, link_factor=100)
    report = commlens.load(recorded(slowed)).report()
    assert [each.kind for each in report.slowdowns] == ["rank", "link"]
    first, second = report.slowdowns
    assert second.cost_s < 0.1 * second.gain_s and first.gain_s == pytest.approx(first.cost_s)
    gained_s = simulate(slowed).step_s - simulate(job).step_s
    assert first.gain_s + second.gain_s == pytest.approx(gained_s, rel=0.03)
    assert "With those above fixed, fixing it gains" in second.summary


def test_a_step_that_is_mostly_latency_is_explained(writers, tmp_path):
    """Forty small ops, each after some compute, so that they can't be fused."""
    for rank in range(2):
        with writers.open(tmp_path, rank=rank, world_size=2) as writer:
            for seq in range(400):
                op = ("all_reduce", "all_gather")[seq % 2]
                writer.run(op, seq=seq, step=seq // 40, launch_ns=seq * 10**6, duration_ns=800_000)
                if seq % 40 == 39:
                    writer.step(seq // 40 + 1, (seq + 1) * 10**6 - 1000)
    [slowdown] = commlens.load(tmp_path).report().slowdowns
    assert (slowdown.kind, slowdown.advice) == ("communication", "")
    assert "in 40 small ops" in slowdown.summary and slowdown.gain_s == pytest.approx(0.032, 0.02)


def test_ranks_that_take_turns_are_explained(writers, tmp_path):
    """Rank 0 asks three others in turn, and they all have as much work."""
    for rank in range(4):
        with writers.open(tmp_path, rank=rank, world_size=4) as writer:
            seq, now_ns = 0, 0
            for step in range(10):
                for turn in range(4):
                    now_ns += 10**7 * (turn == rank)
                    until_ns = (4 * step + turn + 1) * (10**7 + 1000)
                    writer.run(
                        "broadcast",
                        seq=seq,
                        root=turn,
                        step=step,
                        launch_ns=now_ns,
                        duration_ns=until_ns - now_ns,
                    )
                    seq, now_ns = seq + 1, until_ns
                writer.step(step + 1, now_ns)
    report = commlens.load(tmp_path).report()
    assert found_in(report)["waiting"] == pytest.approx(0.03, rel=0.01)
    assert sum(each.gain_s for each in report.slowdowns) == pytest.approx(0.03, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "changed"),
    [
        (["bandwidth=4"], {"transfer_factor": 5}),
        (["compute=2"], {"compute_s": 0.05}),
        (["compute=0.5", "bandwidth=2"], {"compute_s": 0.2, "transfer_factor": 10}),
    ],
)
def test_a_what_if_gives_the_step_of_the_changed_job(recorded, changes, changed):
    job = Job(pp=2, dp=2, tp=2, microbatches=2, transfer_factor=20)
    what_if = commlens.load(recorded(job)).report(what_if=changes).what_if
    assert what_if.step_s == pytest.approx(simulate(replace(job, **changed)).step_s, rel=0.02)
    assert [each.change for each in what_if.changes] == changes


@pytest.mark.parametrize("count", [2, 16])
def test_what_if_the_batch_is_cut_otherwise(recorded, count):
    job = replace(PIPELINE, stage_work=(1, 1.3, 0.8, 0.9))
    what_if = commlens.load(recorded(job)).report(what_if=f"microbatches={count}").what_if
    assert what_if.step_s == pytest.approx(simulate(replace(job, microbatches=count)).step_s, 0.03)


def test_what_if_on_the_command_line(recorded):
    path = recorded(Job(dp=2, tp=2, transfer_factor=20))
    asked = "--what-if", "bandwidth:tp=2", "--what-if", "compute=2"
    result = json.loads(commlens_cli("report", path, "--json", *asked).stdout)
    alone_s = [each["step_s"] for each in result["what_if"]["changes"]]
    assert result["what_if"]["step_s"] < alone_s[1] < alone_s[0] < result["steps"]["mean_s"]
    assert (
        "\nWith bandwidth:tp=2, step time would be " in commlens_cli("report", path, *asked).stdout
    )
    assert "those that do are dp, tp" in (
        commlens_cli("report", path, "--what-if", "bandwidth:ep=2", status=2).stderr
    )
    assert commlens.load(path).report().to_dict()["what_if"] is None


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (["speed=2"], "is none of bandwidth=2"),
        (["compute=nan"], "is none of"),
        (["compute=0"], "needs a number above 0"),
        (["microbatches=2.5"], "needs a whole number"),
        (["microbatches=8"], "needs a pipeline, and the job has none"),
        (["compute=2", "compute=3"], "change the same thing"),
    ],
)
def test_a_what_if_that_makes_no_sense_is_refused(recorded, changes, said):
    with pytest.raises(commlens.InputError, match=said):
        commlens.load(recorded(Job(steps=5))).report(what_if=changes)


def test_with_a_rank_absent_waits_are_not_split_and_nothing_is_predicted(recorded):
    path = recorded(Job(slow=(Slow(0, 0.05),)))
    next(path.glob("rank-0.*")).unlink()
    report = commlens.load(path).report()
    assert found_in(report)["communication"] == pytest.approx(0.05, rel=0.1)
    assert "transfer or waiting, as not all ranks are on record" in report_text(report)
    with pytest.raises(commlens.InputError, match="no what-if can be replayed: some ranks have no"):
        commlens.load(path).report(what_if="compute=2")


def test_tables_are_per_step_and_by_rank(recorded):
    path = recorded(Job(slow=(Slow(2, 0.05),), jitter=0.001))
    rows = commlens.load(path).report("rank").breakdown
    assert [(row.key, row.per_step.count) for row in rows] == [(rank, 3) for rank in range(4)]
    assert [row.per_step.wait_s for row in rows] == pytest.approx([0.05, 0.05, 0, 0.05], abs=0.001)
    assert "Figures are per rank and step" in commlens_cli("report", path, "--by", "rank").stdout


def test_diff_says_which_parts_changed(recorded):
    before, after = recorded(PIPELINE), recorded(replace(PIPELINE, microbatches=12), "finer")
    diff = commlens.load(before).diff(commlens.load(after))
    assert (diff.budget[0].part, round(diff.budget[0].time_s.percent)) == ("bubble", -67)
    moved_s = sum(each.time_s.after - each.time_s.before for each in diff.budget)
    assert moved_s == pytest.approx(diff.time_s.after - diff.time_s.before)
    assert "\n  bubble " in commlens_cli("diff", before, after).stdout


def test_real_traces_have_a_budget_by_their_kernels():
    run = commlens.load(shared_data("kineto/nanogpt-8-gpus"))
    parts = found_in(report := run.report(steps=range(11, 14)))
    assert 1.5 < parts["backward"] / parts["forward"] < 2.5 and parts["optimizer"] > 0.002
    blocked_s = parts["communication"] + parts["waiting"]
    assert blocked_s == pytest.approx(report.steps.blocked_s, rel=0.1)
    alone = commlens.load(shared_data("kineto/nanogpt-overlap")).report()
    assert found_in(alone)["backward"] > 0.03 and not alone.budget_splits_waits


def test_each_row_of_advice_has_a_job_that_follows_it():
    jobs = advised_jobs.cases("cpu") | advised_jobs.cases("cuda")
    assert sorted(jobs) == sorted(row.name for row in ADVICE)
