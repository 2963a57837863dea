"""Budgets, slowness that all ranks share, and advice, on Gloo."""

import time

import pytest
import torch
import torch.distributed as dist

import commlens
from support.no_straggler import *  # noqa: F403
from support.no_straggler import check_advice, rows_for

pytestmark = pytest.mark.timed


@pytest.fixture
def device():
    return "cpu"


@pytest.mark.parametrize("name", rows_for("cpu"))
def test_the_advice_names_the_switch(planned, device, name):
    check_advice(planned, device, name)


def test_slowdowns_that_hide_each_other_add_up_on_64_ranks(run_job, tmp_path):
    """Rank 5 is slow in every step, and rank 40 pauses for longer in every fourth."""

    def job(rank):
        for step in range(16):
            time.sleep(0.2 + 0.4 * (rank == 5) + 1.2 * (rank == 40 and step % 4 == 3))
            dist.all_reduce(torch.ones(4))
            commlens.step()

    run_job(job, 64, {"COMMLENS_DIR": tmp_path})
    report = commlens.load(tmp_path).report()
    straggler, pause = report.slowdowns[:2]
    assert (straggler.ranks, pause.ranks) == ((5,), (40,))
    assert pause.gain_s > 1.3 * pause.cost_s  # alone, the straggler hides a third of it
    gained_s = sum(each.gain_s for each in report.slowdowns)
    assert gained_s == pytest.approx(report.steps.mean_s - report.best_step_s)
