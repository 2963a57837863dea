"""commlens.metrics() on the emulated GPU, where the host runs ahead."""

import pytest
import torch
import torch.distributed as dist

import commlens
from support import emulator
from support.emulator import MS, Kernel, ones
from support.recent_steps import PLANS, budgets_of


@pytest.mark.timed
@pytest.mark.parametrize("name", PLANS)
def test_the_ranks_own_budgets_are_the_reports(emulated, tmp_path, name):
    own, by_rows, reported, error_s = budgets_of(PLANS[name], tmp_path, "cuda")
    assert own == pytest.approx(reported, abs=error_s)
    assert by_rows == pytest.approx(reported, abs=error_s)


@pytest.mark.parametrize("marks", [False, True])
def test_the_steps_are_the_gpus_and_not_the_hosts(run, marks):
    def job():
        weight = ones(1).requires_grad_()
        optimizer = torch.optim.SGD([weight], 0.1)
        optimizer.register_step_pre_hook(lambda *_: torch.cuda._sleep(5 * MS))
        dist.all_reduce(ones(1))
        first = Kernel()  # until its release the GPU runs nothing, so the host gets far ahead
        for _ in range(6):
            torch.cuda._sleep(20 * MS)
            loss = weight.square().sum()
            emulator.set_kernels(10 * MS)
            dist.all_reduce(ones(1))
            emulator.set_kernels()
            loss.backward()
            optimizer.step()
            if marks:
                commlens.step()
        ahead = commlens.metrics()
        first.release()
        torch.cuda.synchronize()
        emulator.settled()
        return ahead, commlens.metrics()

    ahead, found = run(job)
    assert (ahead, found["steps"]) == ({}, 5)
    planted = {"step": 35, "forward": 20, "exposed_communication": 10, "optimizer": 5}
    assert {part: found[f"{part}_s"] * 1e3 for part in planted} == pytest.approx(planted, abs=0.2)


def steps_measured():
    for _ in range(70):
        dist.all_reduce(ones(1))
        commlens.step()
        # With one queue the ends of steps are polled, and those found by one poll have one time.
        torch.cuda.synchronize()
        emulator.settled()
    return [commlens.metrics(last).get("steps") for last in (20, 100)]


def test_only_the_steps_that_the_gpu_timed_are_measured(run):
    assert run(steps_measured) == [20, 69]
    assert run(steps_measured, CUDA_DEVICE_MAX_CONNECTIONS=1) == [4, 31 + 4]
    assert run(steps_measured, COMMLENS_DEVICE_TIMING=0) == [None, None]
