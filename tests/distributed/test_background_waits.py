"""A thread whose ops block beside the steps, as that of an asynchronous checkpoint does."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

import commlens

pytestmark = pytest.mark.timed

SIZE, STEPS, WORK_S, DELAY_S = 3, 16, 0.06, 0.06


def test_its_waits_hide_no_straggler_and_are_not_exposed(run_job, tmp_path):
    def job(rank):
        savers, written = dist.new_group(), threading.Semaphore(0)

        def save():
            """Rank 0 writes for four steps at a time, and the other ranks' threads wait for it."""
            for _ in range(STEPS // 4):
                if rank == 0:
                    written.acquire()
                dist.all_reduce(torch.ones(2), group=savers)

        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        dist.barrier()
        (saver := threading.Thread(target=save)).start()
        for step in range(STEPS):
            time.sleep(WORK_S + DELAY_S * (rank == 1))
            dist.all_reduce(torch.ones(1))
            optimizer.step()
            if step % 4 == 3:
                written.release()
        saver.join()

    run_job(job, SIZE, {"COMMLENS_DIR": tmp_path})
    report = commlens.load(tmp_path).report()
    assert [(each.kind, each.ranks) for each in report.slowdowns] == [("rank", (1,))]
    assert report.slowdowns[0].cost_s == pytest.approx(DELAY_S, rel=0.2)
    # Two ranks of three wait for the straggler. The savers' waits would add most of a step each.
    assert report.steps.exposed_s == pytest.approx(DELAY_S * 2 / SIZE, abs=WORK_S / 3)


@pytest.mark.parametrize("meets", [True, False], ids=["in a file", "not at all"])
def test_ranks_that_meet_in_a_way_of_their_own_get_no_all_clear(report_of, tmp_path, meets):
    def prepare():
        time.sleep(0.08)

    def job(rank):
        for step in range(12):
            ready = tmp_path / f"ready-{step}"
            if rank == 1 or not meets:
                prepare()
                ready.touch()
            while not ready.exists():
                time.sleep(0.001)
            dist.all_reduce(torch.ones(1))
            commlens.step()

    report = report_of(job)
    assert report.stragglers == ()
    if meets:
        assert "in prepare (" in report.doubt and "not recorded" in report.doubt
    else:
        assert report.doubt is None
