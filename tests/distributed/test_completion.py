"""How events end, and what the caller sees meanwhile.

Ranks are put in order through the store, so that nothing here depends on the machine's speed.
"""

import gc
import re
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import commlens
from support.ranks import wait_until

MS = 1_000_000
WITHOUT = {"COMMLENS_DISABLE": 1}


def signal(name):
    dist.distributed_c10d._get_default_store().set(name, "")


def await_signal(name):
    dist.distributed_c10d._get_default_store().wait([name])


def test_an_async_op_ends_when_it_completes_not_when_it_is_waited_for(run_job):
    def job(rank):
        if rank == 1:
            await_signal("launched")
            time.sleep(0.2)
            dist.all_reduce(torch.ones(4))
            return None
        work = dist.all_reduce(torch.ones(4), async_op=True)
        [pending] = commlens.events()
        signal("launched")
        wait_until(lambda: commlens.events()[0].status == "ok")
        time.sleep(0.3)
        waited_ns = time.monotonic_ns()
        work.wait()
        return pending, waited_ns, commlens.events()[0]

    pending, waited_ns, event = run_job(job)[0]
    assert (pending.status, pending.end_ns) == ("pending", None)
    assert event.launch_ns + 200 * MS <= event.end_ns <= waited_ns - 300 * MS
    assert (event.timing, event.async_op, event.blocked_start_ns) == ("future", True, None)


def test_the_caller_is_blocked_for_all_of_a_sync_op_and_the_wait_of_an_async_one(run_job):
    def job(rank):
        dist.all_reduce(torch.ones(4))
        if rank == 1:
            await_signal("waiting")
            time.sleep(0.3)
        work = dist.all_reduce(torch.ones(4), async_op=True)
        time.sleep(0.05)
        if rank == 0:
            signal("waiting")
        work.wait()
        return commlens.events()

    sync, overlapped = run_job(job)[0]
    assert (sync.blocked_start_ns, sync.blocked_end_ns) == (sync.launch_ns, sync.end_ns)
    assert overlapped.launch_ns + 50 * MS <= overlapped.blocked_start_ns
    assert overlapped.blocked_start_ns < overlapped.end_ns <= overlapped.blocked_end_ns


@pytest.mark.parametrize("how", ["wait", "future", "poll"])
def test_the_event_is_finished_as_soon_as_the_caller_knows(run_job, how):
    def job(rank):
        returned_ns = []
        for _ in range(1500):
            tensor = torch.ones(1)
            work = dist.all_reduce(tensor, async_op=True)
            if how == "wait":
                work.wait()
            elif how == "future":
                assert work.get_future().wait()[0] is tensor
            else:
                while not work.is_completed():
                    time.sleep(0)
            returned_ns.append(time.monotonic_ns())
        return returned_ns, commlens.events()

    [(returned_ns, events)] = run_job(job, 1)
    assert all(event.end_ns <= ns for event, ns in zip(events, returned_ns, strict=True))


def test_polling_and_any_source_behave_as_without_us(run_job):
    def job(rank):
        if rank > 0:
            await_signal(f"turn {rank}")
            dist.send(torch.full((2,), float(rank)), 0)
            return None
        seen = []
        for sender in (2, 1):
            tensor = torch.zeros(2)
            work = dist.irecv(tensor)
            seen.append(work.is_completed())
            signal(f"turn {sender}")
            seen += [work.wait(), work.is_completed(), work._source_rank(), tensor.tolist()]
        return seen, commlens.events()

    seen, events = run_job(job, 3)[0]
    assert seen == run_job(job, 3, WITHOUT)[0][0]
    assert [(e.peer, e.seq, e.status, e.timing) for e in events] == [
        (2, 1, "ok", "observed"),
        (1, 1, "ok", "observed"),
    ]


def test_nothing_is_retained(run_job):
    def job(rank):
        waited, unwaited, sent = (torch.ones(4) for _ in range(3))
        alive = [weakref.ref(tensor) for tensor in (waited, unwaited, sent)]
        dist.all_reduce(waited, async_op=True).get_future().wait()
        dist.all_reduce(unwaited, async_op=True)
        work = dist.isend(sent, 1) if rank == 0 else dist.recv(sent, 0)
        dist.barrier()
        del waited, unwaited, sent, work
        wait_until(lambda: gc.collect() >= 0 and not any(tensor() is not None for tensor in alive))
        return commlens.events()

    assert [(event.op, event.status) for event in run_job(job)[0]] == [
        ("all_reduce", "ok"),
        ("all_reduce", "ok"),
        ("send", "pending"),  # nobody ever saw it end
        ("barrier", "ok"),
    ]


def test_a_waited_work_leaves_torchs_registry(run_job):
    def job(rank):
        from torch.distributed._functional_collectives import (
            allow_inflight_collective_as_graph_input_ctx,
        )

        size = torch._C._distributed_c10d._get_work_registry_size
        with allow_inflight_collective_as_graph_input_ctx():
            tensors = torch.ones(4), torch.ones(4)
            works = [dist.all_reduce(tensors[0], async_op=True)]
            works.append((dist.irecv if rank else dist.isend)(tensors[1], 1 - rank))
            registered = size()
            for work in works:
                work.wait()
            return registered, size()

    assert run_job(job) == [(2, 0), (2, 0)]


def raised(call):
    with pytest.raises(RuntimeError) as caught:
        call()
    return type(caught.value).__name__, str(caught.value)


FAILURES = {
    "sync": lambda group: dist.all_reduce(torch.ones(4), group=group),
    "async": lambda group: dist.all_reduce(torch.ones(4), group=group, async_op=True).wait(),
    "future": lambda group: dist.barrier(group, async_op=True).get_future().wait(),
    "recv": lambda group: dist.irecv(torch.ones(4), 1, group).wait(timedelta(seconds=0.2)),
    "reduce_scatter": lambda g: dist.reduce_scatter_tensor(torch.ones(1), torch.ones(2), group=g),
    "monitored_barrier": lambda group: dist.monitored_barrier(group, timedelta(seconds=0.2)),
}


@pytest.mark.parametrize("how", FAILURES)
def test_a_timeout_fails_the_event_and_reaches_the_caller(run_job, how):
    def job(rank):
        group = dist.new_group()
        group.set_timeout(timedelta(seconds=0.2))
        return (raised(lambda: FAILURES[how](group)), commlens.events()) if rank == 0 else None

    def lasting_part(error):
        # A monitored barrier quotes what was left of its timeout when it began to wait.
        return re.sub(r"waiting \d+ms", "", str(error)) if how == "monitored_barrier" else error

    error, [event] = run_job(job)[0]
    assert lasting_part(error) == lasting_part(run_job(job, 2, WITHOUT)[0][0])
    assert event.status == "failed"
    assert "Timed out" in event.error and event.error.partition("\n")[0] in error[1]
    assert event.end_ns - event.launch_ns >= 190 * MS


def test_a_refused_op_fails_and_does_not_shift_the_numbering(run_job):
    def job(rank):
        error = None
        if rank == 0:
            error = raised(lambda: dist.all_gather([torch.ones(1)], torch.ones(1)))
        dist.barrier()
        return error, commlens.events()

    (error, (refused, ours)), (_, [theirs]) = run_job(job)
    assert error == run_job(job, 2, WITHOUT)[0][0]
    assert (refused.status, refused.error, refused.seq) == ("failed", error[1], None)
    assert ours.seq == theirs.seq == 1


def test_an_op_that_completes_after_a_wait_timed_out_is_ok(run_job):
    def job(rank):
        if rank == 1:
            await_signal("timed out")
            return dist.barrier()
        work = dist.barrier(async_op=True)
        raised(lambda: work.wait(timedelta(seconds=0.05)))
        [failed] = commlens.events()
        signal("timed out")
        work.wait()
        return failed, commlens.events()[0]

    failed, finished = run_job(job)[0]
    assert (failed.status, finished.status, finished.error) == ("failed", "ok", None)
    assert finished.end_ns > failed.end_ns


def test_two_thousand_async_ops_are_all_finished_at_exit(run_job, tmp_path):
    def job(rank):
        works = [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(2000)]
        for work in works:
            work.wait()

    run_job(job, 2, {"COMMLENS_DIR": tmp_path})
    run = commlens.load(tmp_path)
    assert sorted(run.events.group_by("rank", "status").len().rows()) == [
        (0, "ok", 2000),
        (1, "ok", 2000),
    ]
    assert run.report().warnings == ()
