"""The critical path that the page draws."""

from collections import Counter

import pytest

import commlens
from commlens.analysis.overview.building import build_overview
from support.cli import shared_data
from support.simulator import Job, Slow, simulate, write


def paths_of(directory):
    """For each step, its length and the time that its path spends on each rank and in transfers."""
    run = commlens.load(directory)
    report = run.report("step")
    lengths_s = {row.key: row.step_s for row in report.breakdown}
    for step in build_overview(*run._analysed(None, None), report).steps:
        times_s = Counter()
        for part in step.path or ():
            times_s["transfer" if part.is_transfer else part.rank] += part.to_s - part.from_s
        if step.step > 1:  # until then the ranks, which start unevenly, are out of step
            yield lengths_s[step.step], times_s


def test_it_runs_through_the_straggler_and_is_as_long_as_the_step(writers, tmp_path):
    write(simulate(Job(dp=2, tp=2, slow=(Slow(3, 0.1, spread=True),))), writers, tmp_path)
    paths = list(paths_of(tmp_path))
    assert len(paths) == 18
    for step_s, times_s in paths:
        assert times_s.total() == pytest.approx(step_s, rel=0.01) and times_s[3] > 0.95 * step_s


def test_it_runs_through_the_overloaded_stage_of_a_production_job():
    paths = list(paths_of(shared_data("production/slow-stage")))
    whole_s, times_s = sum(each for each, _ in paths), sum((each for _, each in paths), Counter())
    assert times_s.total() == pytest.approx(whole_s, rel=0.03)
    assert times_s[6] + times_s[7] > 0.55 * whole_s and times_s["transfer"] < 0.1 * whole_s
