"""The same jobs give the same events under Gloo, MPI and NCCL."""

import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import commlens
from commlens.workloads.world import all_gather_flat
from support import every_op
from support.ranks import wait_until

MS = 1_000_000
hosts_only = pytest.mark.parametrize("backend", ["gloo", "mpi"], indirect=True)


@pytest.mark.smoke
def test_every_op_gives_one_finished_event(backend):
    def job(rank):
        before_ns = time.monotonic_ns()
        expected = every_op.run_every_op(rank, skip=backend.lacks, ones=backend.ones)
        return before_ns, expected, backend.events(), time.monotonic_ns()

    results = backend.run(job, every_op.SIZE)
    for rank, (before_ns, expected, events, after_ns) in enumerate(results):
        every_op.assert_events_match(events, expected)
        for event in events:
            assert (event.rank, event.backend, event.status) == (rank, backend.name, "ok")
            assert (event.group, event.group_size, event.error) == ("default", 3, None)
            assert before_ns <= event.launch_ns <= event.start_ns <= event.end_ns <= after_ns + MS
            assert (event.blocked_end_ns or 0) >= event.end_ns or event.async_op
            assert Path(event.site.rpartition(":")[0]).name == "every_op.py"
            assert (event.device.partition(":")[0], event.origin) == (backend.device, "c10d")
        collectives = [event for event in events if event.op not in ("send", "recv")]
        assert [event.seq for event in collectives] == list(range(1, len(collectives) + 1))
        assert {event.timing for event in collectives} <= backend.collective_timings
        assert events[-1].timing in backend.message_timings
    assert len({event.group_id for _, _, events, _ in results for event in events}) == 1


def test_a_batched_ring(backend):
    def job(rank):
        dist.all_reduce(backend.ones(1))
        ring = [
            dist.P2POp(dist.isend, backend.ones(3), (rank + 1) % 3),
            dist.P2POp(dist.irecv, backend.ones(3), (rank - 1) % 3),
        ]
        works = dist.batch_isend_irecv(ring)
        assert all(type(work) is dist.Work and work.wait() for work in works)
        return backend.events()[1:]

    for rank, events in enumerate(backend.run(job, 3)):
        assert [(e.op, e.peer, e.bytes, e.seq, e.status, e.async_op) for e in events] == [
            ("send", (rank + 1) % 3, 12, 1, "ok", True),
            ("recv", (rank - 1) % 3, 12, 1, "ok", True),
        ]
        assert {event.timing for event in events} <= backend.message_timings


@pytest.mark.smoke
def test_rows_in_the_profiler(backend):
    def job(rank):
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
            for async_op in (False, True):
                work = dist.all_reduce(backend.ones(2, 3), async_op=async_op)
            work.wait()
            (dist.recv if rank else dist.send)(backend.ones(7), 1 - rank)
            backend.synchronize()
        averages = profiler.key_averages(group_by_input_shape=True)
        rows = [(row.key, row.input_shapes, row.count) for row in averages if "commlens" in row.key]
        fields = [event.kwinputs for event in profiler.events() if "commlens" in event.name]
        return rows, [(int(f["start_ns"]), int(f["end_ns"])) for f in fields], backend.events()

    rows, times, events = backend.run(job)[1]
    assert rows == [
        (f"commlens::{backend.name}:all_reduce [default]", [[2, 3]], 2),
        (f"commlens::{backend.name}:recv [default]", [[7]], 1),
    ]
    assert times == [(event.start_ns, event.end_ns) for event in events]


def test_a_refused_op_fails_and_takes_no_number(backend):
    def job(rank):
        if rank == 0:
            with pytest.raises((RuntimeError, ValueError)):
                all_gather_flat(backend.ones(6), backend.ones(1))
        dist.all_reduce(backend.ones(1))
        return [(event.op, event.status, event.seq) for event in backend.events()]

    assert backend.run(job) == [
        [("all_gather", "failed", None), ("all_reduce", "ok", 1)],
        [("all_reduce", "ok", 1)],
    ]


@pytest.mark.parametrize("how", ["sync", "async", "recv"])
def test_an_op_lasts_until_its_late_peer_has_come(backend, how, tmp_path):
    def exchange(rank):
        if how == "recv":
            return dist.send(backend.ones(4), 0) if rank else dist.irecv(backend.ones(4), 1)
        return dist.all_reduce(backend.ones(4), async_op=how == "async")

    def job(rank):
        for late in (False, True):  # NCCL connects in the first round
            if late and rank == 1:
                wait_until((tmp_path / "launching").exists)
                time.sleep(0.4)
            elif late:
                (tmp_path / "launching").touch()
            if work := exchange(rank):
                work.wait()
            backend.synchronize()
        return backend.events()[-1]

    early, late = backend.run(job)
    assert late.launch_ns - MS <= early.end_ns
    assert early.end_ns - early.start_ns >= 200 * MS
    assert early.blocked_end_ns - early.blocked_start_ns >= 200 * MS


def test_an_async_op_ends_when_it_completes_not_when_it_is_waited_for(backend):
    def job(rank):
        work = dist.all_reduce(backend.ones(4), async_op=True)
        wait_until(lambda: commlens.events()[0].status == "ok")
        time.sleep(0.1)
        waited_ns = time.monotonic_ns()
        work.wait()
        return waited_ns, backend.events()

    for waited_ns, [event] in backend.run(job):
        assert event.end_ns <= waited_ns - 99 * MS
        assert event.blocked_start_ns is None


def test_a_subgroup_has_global_ranks(backend):
    def job(rank):
        group = dist.new_group([0, 2], group_desc="ends")
        if rank == 1 and backend.name == "mpi":
            dist.ProcessGroupMPI.create([0, 2])  # MPI needs every rank for this; torch skips it
        if rank != 1:
            dist.broadcast(backend.ones(1), src=2, group=group)
            (dist.recv if rank else dist.send)(backend.ones(1), 2 - rank, group)
        return [(e.group, e.group_size, e.root, e.peer) for e in backend.events()]

    assert backend.run(job, 3) == [
        [("ends", 2, 2, None), ("ends", 2, None, 2)],
        [],
        [("ends", 2, 2, None), ("ends", 2, None, 0)],
    ]


@hosts_only
def test_any_source_recvs_get_their_real_sources(backend):
    def job(rank):
        sources = []
        for _ in range(100 if rank else 200):
            tensor = torch.full((1,), rank)
            if rank:
                dist.send(tensor, 0)
            else:
                sources.append(dist.recv(tensor))
                assert sources[-1] == tensor.item()
        return sources, backend.events()

    sources, events = backend.run(job, 3)[0]
    assert [event.peer for event in events] == sources
    for sender in (1, 2):
        assert [event.seq for event in events if event.peer == sender] == list(range(1, 101))


@pytest.mark.smoke
def test_ddp_gives_bit_identical_weights(backend):
    def job(rank):
        torch.manual_seed(0)
        model = torch.nn.Linear(32, 32).to(backend.device)
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.Adam(model.parameters())
        torch.manual_seed(rank)
        for _ in range(3):
            model(torch.randn(4, 32).to(backend.device)).square().sum().backward()
            optimizer.step()
        return model.module.weight.tolist(), backend.events()

    weights, events = backend.run(job)[0]
    assert (weights, []) == backend.run(job, env={"COMMLENS_DISABLE": 1})[0]
    buckets = [event for event in events if event.op == "all_reduce"]
    assert [(event.bytes, event.status) for event in buckets] == [(33 * 32 * 4, "ok")] * 3
    assert [event.future_taken for event in events] == [event in buckets for event in events]
    assert {event.timing for event in buckets} <= backend.collective_timings
    assert all(event.waited for event in events)


def test_the_record_says_whether_a_work_was_ever_waited_for(backend):
    def job(rank):
        works = [dist.all_reduce(backend.ones(4), async_op=True) for _ in range(4)]
        dist.all_reduce(backend.ones(4))
        wait_until(lambda: all(event.status == "ok" for event in backend.events()))
        works[0].wait()
        wait_until(works[1].is_completed)
        works[2].get_future().wait()
        return [(event.waited, event.dispatching) for event in backend.events()]

    assert backend.run(job)[0] == [(waited, False) for waited in (True, True, None, False, True)]


@pytest.mark.smoke
@pytest.mark.parametrize("checkpoints", [False, True])
def test_ddps_wait_for_a_late_rank_is_seen(backend, checkpoints, tmp_path):
    class Model(torch.nn.Sequential):
        def forward(self, values):
            first, middle, last = self
            if checkpoints:  # its bucket is launched in a backward pass of its own
                return last(checkpoint(middle, first(values), use_reentrant=True))
            return last(middle(first(values)))

    def job(rank):
        model = Model(*(torch.nn.Linear(32, 32) for _ in range(3))).to(backend.device)
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.004)
        for step in range(3):  # DDP rebuilds its buckets in the second
            loss, known = model(backend.ones(4, 32)).sum(), len(backend.events())
            if step == 2 and rank == 1:
                wait_until((tmp_path / "blocked").exists)
                time.sleep(0.2)
            elif step == 2:
                threading.Thread(target=signal_once_blocked, args=[known]).start()
            loss.backward()
        return backend.events()[known:]

    def signal_once_blocked(known):
        wait_until(lambda: any(event.blocked_start_ns for event in commlens.events()[known:]))
        (tmp_path / "blocked").touch()

    buckets, late = backend.run(job)
    assert len(buckets) == 3 and all(event.waited for event in buckets + late)
    assert buckets[0].blocked_start_ns + 200 * MS <= late[0].launch_ns + MS
    assert late[0].launch_ns - MS <= buckets[0].blocked_end_ns == buckets[0].end_ns
