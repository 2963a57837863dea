"""The one rule for what a report names, and what a new kind of slowdown needs."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import commlens
from commlens.analysis.chance import find_excess
from commlens.analysis.steps.pace import find_slower_from
from commlens.analysis.whatif import advice
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.scenarios import SCENARIOS
from commlens.analysis.whatif.significance import MIN_GAIN
from commlens.views.terminal import report_text
from support.simulator import Job, Slow, simulate, write

NOISES = {
    "normal": lambda random, shape: 1 + 0.1 * random.normal(size=shape),
    "long tail": lambda random, shape: random.lognormal(0, 0.4, shape),
    "pauses": lambda random, shape: random.normal(1, 0.02, shape) + (random.random(shape) < 0.1),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("shape", [(20, 2), (20, 8), (100, 4)])
def test_noise_alone_marks_a_peer_in_few_jobs(noise, shape):
    random = np.random.default_rng(0)
    marked = [find_excess(NOISES[noise](random, shape), 0.04)[1].any() for _ in range(200)]
    assert np.mean(marked) <= 0.02


@given(st.integers(0, 10**6), st.integers(2, 9), st.integers(0, 40), st.integers(5, 20))
def test_a_clear_slowdown_is_marked_in_exactly_its_steps(seed, peers, first, length):
    work_s = np.random.default_rng(seed).normal(1, 0.01, (60, peers))
    truth = np.zeros(work_s.shape, bool)
    truth[first : first + length, seed % peers] = True
    excess_s, slow = find_excess(work_s + 0.3 * truth, 0.04)
    # One healthy step at the edge of a run is too little to show that the slowdown had ended.
    assert (slow == truth)[1:-1].all()
    assert excess_s[truth].mean() == pytest.approx(0.3, abs=0.03)


def test_a_small_delay_needs_many_steps_to_stand_out_from_noise():
    work_s = np.random.default_rng(0).normal(1, 0.1, (400, 4)) + np.array([0.12, 0, 0, 0])
    assert not find_excess(work_s[:6], 0.04)[1].any()
    assert find_excess(work_s, 0.04)[1].any(axis=0).tolist() == [True, False, False, False]


def test_a_job_is_slower_only_if_it_stays_so():
    steps, lengths_s = np.arange(60), np.random.default_rng(0).normal(1, 0.02, 60)
    assert find_slower_from(steps, lengths_s + 0.2 * (steps >= 40)).step == 40
    checkpoints_s = 5.0 * (steps % 15 == 9)
    assert find_slower_from(steps, lengths_s + checkpoints_s) is None
    assert find_slower_from(steps, lengths_s + checkpoints_s + 0.2 * (steps >= 30)).step == 30


@pytest.mark.parametrize(("gain", "named"), [(0.6 * MIN_GAIN, []), (1.5 * MIN_GAIN, [(1,)])])
def test_a_sure_straggler_is_named_only_if_it_matters(writers, tmp_path, gain, named):
    job = Job(jitter=0.001)
    slow = Slow(1, gain / (1 - gain) * simulate(job).step_s)
    write(simulate(dataclasses.replace(job, slow=(slow,))), writers, tmp_path)
    assert [each.ranks for each in commlens.load(tmp_path).report().slowdowns] == named


@dataclasses.dataclass(frozen=True, kw_only=True)
class FullPrecision(Scenario):
    kind, title, bottleneck = "precision", "Full precision", "full precision"

    def describe(self, words):
        return f"compute before {words.op} could take half as long"


def find_full_precision(model):
    change, launch = model.fix_work(-model.work_s / 2)
    yield FullPrecision(
        change=change, step_indices=model.every_step, launch=launch, cause="float32"
    )


def test_a_new_kind_of_slowdown_is_a_class_and_a_row(writers, tmp_path, monkeypatch):
    monkeypatch.setitem(SCENARIOS, FullPrecision, find_full_precision)
    row = advice.Advice("autocast", "precision", None, "float32", "Use autocast.")
    monkeypatch.setattr(advice, "ADVICE", (*advice.ADVICE, row))
    write(simulate(Job()), writers, tmp_path)
    report, page = commlens.load(tmp_path).page()
    [slowdown] = report.to_dict()["slowdowns"]
    assert slowdown["kind"] == "precision" and "Full precision: fixing it gains" in page
    halved_s = simulate(Job(compute_s=0.05)).step_s
    assert slowdown["expected_step_s"] == pytest.approx(halved_s, rel=0.02)
    assert "\n  Fix: Use autocast.\n" in report_text(report)
