"""Tests of budgets, shared slowness and advice, which run on Gloo and on the emulated GPU.

A test module imports them, and has a `device` fixture. How near the figures come to the truth is
measured in benchmarks/advice.py and benchmarks/budget.py.
"""

from dataclasses import replace

import pytest

import commlens
from commlens.views.terminal import report_text
from support import planned_jobs
from support.advised_jobs import advised_in, cases
from support.planned_jobs import WARM_UP, Plan
from support.planted_budgets import found_in, planted_in

HYBRID = Plan(
    {"pp": 2, "dp_shard": 2, "ep": 2},
    steps=9,
    rows=40,
    microbatches=2,
    forward_s=0.12,
    backward_s=0.24,
    optimizer_s=0.02,
    data_s=0.015,
)
_SAID = {
    "persistent_workers": ("each epoch's first batch", "persistent_workers=True"),
    "shared_num_workers": ("_Batches.__getitem__", "num_workers from 0 to 1 or more"),
    "dynamic_shapes": ("The bottleneck is recompiling.", "dynamic=True"),
    "process_for_thread": ("holds the GIL", "multiprocessing.Process"),
    "no_grad": ("grows steadily from the start, in backward", "Call broadcast at advised_jobs.py"),
    "broadcast_buffers": ("DDP's buffers", "broadcast_buffers=False"),
    "set_requires_gradient_sync": ("gradients are reduced 4 times", "FSDPModule.set_requires_gr"),
    "more_microbatches": ("1 microbatch on 2 stages", "n_microbatches=8"),
    "less_tensor_parallelism": ("sharding saves at most",),
    "reshard_after_forward": ("reshard_after_forward=False to fully_shard", "That gains about"),
    "compress_gradients": ("DistributedDataParallel.register_comm_hook",),
}


def rows_for(device):
    """Those about slowness that ranks share, or a cause that no other test has."""
    return [name for name in cases(device) if name in _SAID]


@pytest.fixture
def planned(device, tmp_path, hook_built):
    def planned(plan, name="job"):
        planned_jobs.record(plan, tmp_path / name, device)
        return commlens.load(tmp_path / name)

    return planned


def check_advice(planned, device, name):
    case = cases(device)[name]
    report = planned(case.plan).report(steps=range(WARM_UP, case.plan.steps))
    slowdown, text = advised_in(report, name)[0], report_text(report)
    assert slowdown and (slowdown.kind, slowdown.ranks) == (case.kind, case.ranks), text
    assert all(said in text for said in _SAID[name]) and "async_op" not in text, text
    gained_s = sum(each.gain_s for each in report.slowdowns)
    assert gained_s == pytest.approx(report.steps.mean_s - report.best_step_s)


@pytest.mark.parametrize("changes", [{}, {"chunks": 2}, {"microbatches": 8}], ids=str)
def test_a_hybrid_job_has_a_budget_for_each_stage_and_dimension(planned, changes):
    plan = replace(HYBRID, **changes)
    report = planned(plan).report()
    parts, text = found_in(report), report_text(report)
    # Four ranks share two cores, and torch's own time is in no plan.
    for part, planted_s in planted_in(plan).items():
        assert planted_s - 0.003 < parts[part] < 1.5 * planted_s + 0.03, (part, text)
    assert {each.group for each in report.budget} >= {"mesh_pp", "mesh_dp_shard", "mesh_ep"}
    assert [stage.ranks for stage in report.stage_budgets] == [(0, 1), (2, 3)]
    assert report.pipeline.startswith(f"{plan.microbatches} microbatches on 2 stages")
    assert ("interleaved 2 ways" in report.pipeline) == (plan.chunks == 2)
    advice = [each.advice_name for each in report.slowdowns if each.kind == "bubble"]
    assert advice == ["more_microbatches"] * (plan.microbatches == 2), text
    assert (report.steps.microbatches, report.stragglers) == (plan.microbatches, ())


def test_a_hot_experts_tokens_move_to_the_other_ranks(planned):
    report = planned(replace(HYBRID, hot_share=0.85)).report()
    hot, bubble = report.slowdowns[:2]
    assert (hot.title, hot.ranks, hot.hosts, bubble.kind) == ("Hot expert", (1, 3), (), "bubble")
    assert "1.7 times an even share of the tokens" in hot.summary and not report.stragglers
    # Three microbatches' turns are 70% longer. Were the tokens to vanish, it would be twice that.
    assert hot.gain_s == pytest.approx(3 * 0.18 * 0.7, rel=0.15)


def test_a_pipeline_with_one_microbatch_and_its_twin(planned):
    plan = Plan({"pp": 4}, steps=8, forward_s=0.06, backward_s=0.12)
    report = planned(plan).report(what_if="microbatches=16")
    [bubble] = report.slowdowns
    assert found_in(report)["bubble"] / report.steps.mean_s == pytest.approx(0.74, abs=0.03)
    assert bubble.expected_step_s == pytest.approx(report.what_if.step_s)
    assert bubble.expected_step_s == pytest.approx(0.18 * 19 / 16 + 0.01, rel=0.2)
    twin = planned(replace(plan, microbatches=16), "twin").report()
    assert not [each for each in twin.slowdowns if each.kind == "bubble"]


def test_an_evaluation_is_between_steps_and_no_slowdown(planned):
    plan = Plan(steps=13, evaluates_every=5)
    report = planned(plan).report(steps=range(WARM_UP, plan.steps))
    parts = found_in(report)
    for part, planted_s in planted_in(plan).items():
        assert parts[part] == pytest.approx(planted_s, rel=0.15, abs=0.003), part
    assert report.slowdowns == ()
