"""`check` on jobs whose hosts run ahead of their GPUs: a hang is placed where it began."""

import time

import pytest
import torch
import torch.distributed as dist

import commlens
from commlens.views.diagnosis import check_text
from support import gpu_hangs
from support.gpu_hangs import MS, SIZE, Fault, started_on_gpus, train
from support.hung_jobs import FOR_EVER_S, STUCK_S, assert_steps_are_the_reports

LIMIT_S = 60
KINDS = {"host": "missing", "gpu": "stalled"}


def others(rank):
    return tuple(each for each in range(SIZE) if each != rank)


def summary(check):
    return [(each.kind, each.ranks, each.step, each.waiting) for each in check.findings]


def truth(fault):
    return [(KINDS[fault.where], (fault.rank,), fault.step, others(fault.rank))]


def settled(directory, condition):
    """The diagnosis once `condition` holds of it and no rank launches any more, or the last one."""
    deadline_s = time.monotonic() + LIMIT_S
    before = commlens.load(directory).check(STUCK_S)
    while True:
        time.sleep(STUCK_S)
        after = commlens.load(directory).check(STUCK_S)
        is_still = before.events == after.events
        if (condition(before) and condition(after) and is_still) or time.monotonic() > deadline_s:
            return after
        before = after


def hang_at(directory, fault):
    check = settled(directory, lambda check: summary(check) == truth(fault))
    assert summary(check) == truth(fault), check_text(check)
    return check


@pytest.mark.parametrize(
    ("layout", "backend", "queues", "host_ahead"),
    [
        ("ddp", "nccl", 8, False),
        ("ddp", "nccl2", 8, True),
        ("fsdp", "nccl", 8, True),
        ("hsdp", "nccl2", 1, False),
        ("tensor_parallel", "nccl", 1, True),
        ("pipeline", "nccl", 8, True),
    ],
)
def test_a_stuck_host_and_then_a_stuck_gpu(emulated, tmp_path, layout, backend, queues, host_ahead):
    host, gpu, release = Fault("host", 2, 3), Fault("gpu", 1, 6), tmp_path / ".release"
    program = train(getattr(gpu_hangs, layout), [host, gpu], release, host_ahead=host_ahead)
    with started_on_gpus(tmp_path, program, backend, queues=queues) as job:
        [finding] = hang_at(tmp_path, host).findings
        assert any(frame.endswith(" load_batch") for frame in finding.stacks[0].frames)
        assert finding.suspected and [each.step for each in finding.last] == [host.step - 1]
        release.touch()
        assert hang_at(tmp_path, gpu).findings[0].suspected
        job.finding(lambda found: found.waited_s > 1)
    check = commlens.load(tmp_path).check(STUCK_S)
    assert summary(check) == truth(gpu) and not check.findings[0].suspected, check_text(check)
    assert [(each.status, each.step) for each in check.findings[0].last] == [("ok", gpu.step - 1)]
    assert "CUDA_LAUNCH_BLOCKING" in check.findings[0].fix
    assert assert_steps_are_the_reports(check, tmp_path) > 1


@pytest.mark.parametrize(("where", "backend"), [("gpu", "nccl"), ("host", "nccl2")])
def test_an_nccl_timeout_does_not_move_the_blame(emulated, tmp_path, where, backend):
    fault = Fault(where, 3, 2)
    program = train(gpu_hangs.ddp, [fault], tmp_path / ".release", host_ahead=True)
    with started_on_gpus(tmp_path, program, backend, timeout_s=2) as job:
        job.finding(lambda found: found.waits and all(w.status == "failed" for w in found.waits))
    check = commlens.load(tmp_path).check()
    assert summary(check) == truth(fault) and not check.findings[0].suspected, check_text(check)


def test_a_first_message_that_holds_the_host_leads_to_the_rank_that_never_sent(emulated, tmp_path):
    def program(rank):
        if rank == 1:
            gpu_hangs.load_batch(tmp_path / ".release")
        values = torch.zeros(8, device="cuda")
        ops = [dist.P2POp(dist.isend, values, rank + 1)] if rank < SIZE - 1 else []
        ops += [dist.P2POp(dist.irecv, values.clone(), rank - 1)] if rank else []
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        torch.cuda.synchronize()

    with started_on_gpus(tmp_path, program):
        [finding] = hang_at(tmp_path, Fault("host", 1, None)).findings
    assert any(frame.endswith(" load_batch") for frame in finding.stacks[0].frames)


def test_hosts_that_run_ahead_into_another_group_make_no_deadlock(emulated, tmp_path):
    """Rank 1's host waits in Gloo for rank 0's, whose GPU waits for rank 1's."""

    def program(rank):
        on_host, values = dist.new_group(backend="gloo"), torch.ones(1, device="cuda")
        torch.cuda._sleep(MS * 1000 * FOR_EVER_S * (rank == 1))
        dist.all_reduce(values)
        if rank == 0:
            values.item()
        dist.barrier(on_host)

    with started_on_gpus(tmp_path, program):
        [finding] = hang_at(tmp_path, Fault("gpu", 1, None)).findings
    assert (finding.op, finding.group, finding.suspected) == ("all_reduce", "default", True)


@pytest.mark.parametrize("call", ["synchronize", "item"])
def test_a_host_that_waits_for_its_gpu_before_its_next_op_shows_it_stuck(emulated, tmp_path, call):
    def program(rank):
        values = torch.ones(1, device="cuda")
        for step in range(5):
            torch.cuda._sleep(MS * (1000 * FOR_EVER_S if (rank, step) == (1, 4) else 60))
            values.item() if call == "item" else torch.cuda.synchronize()
            dist.all_reduce(values)
            commlens.step()

    with started_on_gpus(tmp_path, program):
        [finding] = hang_at(tmp_path, Fault("gpu", 1, 4)).findings
    assert finding.message.startswith("Rank 1 waits for a GPU that is stuck in earlier work")


def test_a_rank_that_is_killed_during_a_long_kernel_is_dead_and_not_stalled(emulated, tmp_path):
    def program(rank):
        torch.cuda._sleep(MS * 1000 * FOR_EVER_S)
        dist.all_reduce(torch.ones(1, device="cuda"))
        torch.cuda.synchronize()

    with started_on_gpus(tmp_path, program) as job:
        check = settled(tmp_path, lambda check: check.findings and check.events == 2 * SIZE)
        job.kill([2])
        [finding] = commlens.load(tmp_path).check(FOR_EVER_S).findings
    assert summary(check) == [("stalled", tuple(range(SIZE)), None, ())]
    assert (finding.kind, finding.ranks, finding.faulty_hosts) == ("dead", (2,), ())


def test_a_gpu_that_may_wait_in_a_replayed_graph_is_not_blamed(emulated, tmp_path):
    def program(rank):
        values, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(values)
        if rank == 1:
            gpu_hangs.load_batch(tmp_path / ".release")
        graph.replay()
        dist.all_reduce(values)
        torch.cuda.synchronize()

    with started_on_gpus(tmp_path, program):
        check = settled(tmp_path, lambda check: check.findings and check.events == 3 * SIZE - 1)
    assert [(each.ranks, each.may_wait_unseen) for each in check.findings] == [((), others(1))]
    assert "through CUDA graphs" in check.findings[0].message and check.hosts_at_fault == []
