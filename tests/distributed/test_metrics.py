"""commlens.metrics(), in jobs on Gloo."""

import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import commlens
from support import cli
from support.recent_steps import PLANS, budgets_of


@pytest.mark.timed
@pytest.mark.parametrize("name", PLANS)
def test_the_ranks_own_budgets_are_the_reports(hook_built, tmp_path, name):
    own, by_rows, reported, error_s = budgets_of(PLANS[name], tmp_path, "cpu")
    assert own == pytest.approx(reported, abs=error_s)
    assert by_rows == pytest.approx(reported, abs=error_s)


@pytest.mark.smoke
def test_the_parts_add_up_to_the_jobs_own_step_time(run_job):
    def job(rank):
        dist.barrier()
        commlens.step()
        before = commlens.metrics()
        marks = []
        for _ in range(5):
            with commlens.idle():
                time.sleep(0.004)
            time.sleep(0.02 * rank)
            dist.all_reduce(torch.ones(1))
            marks.append(time.perf_counter())
            commlens.step()
            marks.append(time.perf_counter())
        return before, commlens.metrics(), commlens.metrics(last=4), marks, "polars" in sys.modules

    for before, everything, last, marks, has_polars in run_job(job):
        assert (before, everything["steps"], last["steps"], has_polars) == ({}, 5, 4, False)
        assert all(type(each) is float for each in last.values())
        assert marks[-2] - marks[1] <= 4 * last["step_s"] <= marks[-1] - marks[0]
        assert last["idle_s"] >= 0.004
        assert last["exposed_communication_s"] > 0
        parts_s = last["idle_s"] + last["exposed_communication_s"] + last["other_s"]
        assert parts_s == pytest.approx(last["step_s"])


@pytest.mark.parametrize(("forward_passes", "optimizers"), [(1, 1), (3, 1), (1, 3), (2, 2)])
def test_a_step_has_all_microbatches_and_optimizers(run_job, forward_passes, optimizers):
    def job(rank):
        weights = [torch.ones(1, requires_grad=True) for _ in range(optimizers)]
        each = [torch.optim.SGD([weight], 0.1) for weight in weights]
        counts = []
        for _ in range(10):
            for turn in range(forward_passes):
                sum(weights).square().backward()
                dist.barrier()
                if forward_passes == optimizers:  # they take turns, as a GAN's do
                    each[turn].step()
            for optimizer in each if forward_passes != optimizers else ():
                optimizer.step()
            counts.append(commlens.metrics().get("steps", 0))
        return counts

    [counts] = run_job(job, 1)
    assert [count - counts[3] for count in counts[3:]] == list(range(7))


def test_another_threads_wait_holds_no_step_up(run_job):
    def job(rank):
        dist.barrier()
        commlens.step()
        background = threading.Thread(target=dist.barrier)
        background.start()
        background.join()
        commlens.step()
        return commlens.metrics()["exposed_communication_s"]

    assert run_job(job) == [0, 0]


def test_a_pause_is_in_no_step(run_job):
    def job(rank):
        dist.barrier()
        commlens.step()
        commlens.step()
        commlens.disable()
        commlens.step()
        paused = commlens.metrics()
        commlens.enable()
        commlens.step()
        return paused, commlens.metrics()["steps"]

    assert run_job(job, 1) == [({}, 1)]


def test_it_is_empty_without_a_recorder():
    source = "import sys, commlens; print(commlens.metrics(), {'torch', 'numpy'} & {*sys.modules})"
    assert cli.python(source).stdout == "{} set()\n"
    with pytest.raises(ValueError, match="positive number of steps"):
        commlens.metrics(last=0)
