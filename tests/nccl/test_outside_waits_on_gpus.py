"""On NCCL too, `check` follows a stuck rank's wait to its child or its loader's worker."""

import pytest
import torch
import torch.distributed as dist

import commlens
from support.gpu_hangs import SIZE, started_on_gpus
from support.hung_jobs import STUCK_S
from support.waiting_jobs import (
    FORK,
    WAITS,
    Images,
    assert_the_fork_is_explained,
    check_when,
    fork_with_a_lock_held,
    is_true,
    kill_with_descendants,
    wait_of,
)


def after(prepare):
    def program(rank):
        if rank == 0:
            prepare()
        dist.all_reduce(torch.ones(1, device="cuda"))
        torch.cuda.synchronize()

    return program


@pytest.mark.parametrize("fixed", [False, True])
def test_a_child_that_was_forked_with_a_lock_held_is_the_cause(emulated, tmp_path, fixed):
    with started_on_gpus(tmp_path, after(lambda: fork_with_a_lock_held(None, fixed=fixed))) as job:
        try:
            if fixed:
                assert job.results() == [None] * SIZE
                assert commlens.load(tmp_path).check(STUCK_S).findings == ()
            else:
                assert_the_fork_is_explained(tmp_path, job)
        finally:
            kill_with_descendants(job)


def test_a_loaders_worker_is_found_behind_the_thread_that_pins_memory(emulated, tmp_path):
    def load():
        options = {"num_workers": 2, "pin_memory": True, "multiprocessing_context": FORK}
        list(torch.utils.data.DataLoader(Images(), **options))

    with started_on_gpus(tmp_path, after(load)) as job:
        try:
            check = check_when(tmp_path, lambda check: is_true(wait_of(check, 0), WAITS["loader"]))
        finally:
            kill_with_descendants(job)
    [finding] = check.findings
    assert finding.ranks == (0,) and "DataLoader worker" in finding.cause
