"""The hangs that people really have, on Gloo. benchmarks/hangs.py repeats them."""

import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import commlens
from commlens.views.diagnosis import check_text
from commlens.views.terminal import report_text
from support.hangs import HANGS, assert_is_right, average, checks_of, verdict_of
from support.hung_jobs import FOR_EVER_S, STUCK_S, assert_steps_are_the_reports, started


@pytest.mark.parametrize("name", HANGS)
def test_the_verdict_is_the_same_live_and_after_a_kill(hook_built, tmp_path, name):
    hang = HANGS[name]
    for check in checks_of(hang, tmp_path):
        text = assert_is_right(hang, check)
    assert_steps_are_the_reports(check, tmp_path)
    report = report_text(commlens.load(tmp_path).report())
    assert report.startswith(text.partition("\n")[0]) and "no straggler" not in report
    assert max(map(int, re.findall(r"(\d+)%", report)), default=0) <= 100, report


@pytest.mark.parametrize("in_loader", [False, True])
def test_a_rank_that_may_wait_in_unseen_communication_is_not_blamed(
    hook_built, tmp_path, in_loader
):
    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield time.sleep(FOR_EVER_S)

    def program(rank):
        if rank > 0:
            bare = dist.ProcessGroupGloo(dist.FileStore(str(tmp_path / ".store"), 2), rank - 1, 2)
            bare.barrier().wait()
            if rank == 1:
                list(torch.utils.data.DataLoader(Samples())) if in_loader else time.sleep(
                    FOR_EVER_S
                )
            bare.barrier().wait()
        dist.all_reduce(torch.ones(1))

    blamed, excused = ((1,), (2,)) if in_loader else ((), (1, 2))
    with started(tmp_path, program) as job:
        job.finding(lambda found: (found.ranks, found.may_wait_unseen) == (blamed, excused))
        check = commlens.load(tmp_path).check(STUCK_S)
        too_soon = check_text(commlens.load(tmp_path).check(FOR_EVER_S))
    [finding] = check.findings
    assert (finding.kind, finding.suspected, finding.waiting) == ("missing", True, (0,))
    assert "can't see, through a bare backend" in finding.message
    assert {rank for stack in finding.stacks for rank in stack.ranks} == {1, 2}
    assert check.unseen == ("a bare backend",) and check.hosts_at_fault == []
    assert (
        too_soon.startswith("A hang or a desync can't be ruled out") and "bare backend" in too_soon
    )


def test_ranks_may_come_to_one_op_in_ways_of_their_own(record):
    def job(rank):
        chance, pool = random.Random(rank), ThreadPoolExecutor(3)
        dist.new_group([rank])
        dist.new_group([0, 1], use_local_synchronization=True)
        for _ in range(30):
            if chance.random() < 0.5:
                average(1.0)
            else:
                average(0.0)
        for source in range(3):
            if rank == source:
                dist.broadcast_object_list([1], source)
            else:
                dist.broadcast_object_list([None], source)
        for _ in range(6):
            pool.submit(average, 1.0).result()
        if rank == 0:
            dist.all_reduce(torch.ones(1))
            helper = threading.Thread(target=average, args=(1.0,))
            helper.start()
            helper.join()
        else:
            dist.all_reduce(torch.zeros(1))
            average(1.0)
        dist.destroy_process_group()

    assert commlens.load(record(job, 3)).check().findings == ()


@pytest.mark.parametrize("pause_s", [0, 0.02])
def test_crossed_calls_are_found_wherever_the_steps_seem_to_end(record, pause_s):
    def job(rank):
        metrics = [
            lambda: average(1.0),
            lambda: average(2.0),
        ]
        for step in range(8):
            for metric in metrics[:: -1 if (rank, step) == (1, 3) else 1]:
                metric()
                time.sleep(pause_s)
            dist.barrier()

    assert verdict_of(commlens.load(record(job, 3)).check()) == [("mismatch", "order", (1,))]


def test_an_init_that_failed_and_was_tried_again_leaves_one_record(run_job, tmp_path):
    def job(rank):
        with pytest.raises((ValueError, AssertionError, RuntimeError)):
            dist.init_process_group("nothing:", store=dist.HashStore(), rank=2, world_size=5)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()

    run_job(job, 1, {"COMMLENS_DIR": tmp_path}, join=False)
    check = commlens.load(*tmp_path.iterdir()).check()
    assert (check.world_size, check.events, check.findings, check.warnings) == (1, 1, (), ())
