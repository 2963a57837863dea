"""What only NCCL can show, on a GPU that is real or emulated. Two ranks can share one."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import commlens
from commlens.capture import live
from support import emulator
from support.ranks import wait_until

MS = 1_000_000
KERNELS = {"COMMLENS_NCCL_PLUGIN": 1}
# The watchdog aborts the communicator and leaves the process alive.
SURVIVABLE = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 2, "TORCH_NCCL_DUMP_ON_TIMEOUT": 0}


def connected(group=None):
    """A tensor that has been through the group, so that no later op waits for NCCL's set-up."""
    tensor = torch.ones(2**18, device="cuda")
    dist.all_reduce(tensor, group=group)
    torch.cuda.synchronize()
    return tensor


def times_out_in_wait(work, group):
    with pytest.raises(RuntimeError):
        work.wait(timedelta(seconds=0.5))


ENDINGS = {
    "abort": lambda work, group: dist.distributed_c10d._abort_process_group(group),
    "wait": times_out_in_wait,
    "watchdog": lambda work, group: None,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_stuck_op_is_pending_until_it_has_failed(nccl, ending):
    def job(rank):
        group = dist.new_group(timeout=timedelta(seconds=4 if ending == "watchdog" else 60))
        tensor = connected(group)
        if rank == 1:
            return None
        work = dist.all_reduce(tensor, group=group, async_op=True)
        wait_until(lambda: commlens.events()[1].start_ns)
        time.sleep(0.3)
        stuck = commlens.events()[1]
        ENDINGS[ending](work, group)
        wait_until(lambda: commlens.events()[1].status != "pending")
        return stuck, commlens.events()

    stuck, events = nccl.run(job, env=SURVIVABLE)[0]
    assert (stuck.status, stuck.end_ns) == ("pending", None)
    assert [event.status for event in events] == ["ok", "failed"]


@pytest.mark.parametrize("async_ops", [False, True])
def test_coalesced_ops_share_their_times(nccl, async_ops):
    def job(rank):
        tensor = connected()
        with dist._coalescing_manager(device=tensor.device, async_ops=async_ops) as manager:
            for root, part in enumerate(tensor.chunk(2)):
                dist.broadcast(part, root, async_op=async_ops)
        if async_ops:
            manager.wait()
        return nccl.events()[1:]

    for first, second in nccl.run(job):
        if nccl.name == "nccl2":  # whether it holds a batch's collectives back isn't known
            assert (first.timing, second.timing) == ("launch", "launch")
            continue
        assert first.timing in (nccl.message_timings if async_ops else {"device"})
        assert first.start_ns == second.start_ns < first.end_ns == second.end_ns


@pytest.mark.parametrize("env", [{}, KERNELS], ids=["alone", "plugin"])
def test_a_captured_op_is_a_launch_and_the_plugin_sees_its_replays(nccl, env):
    def job(rank):
        tensor = connected()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, async_op=True).wait()
        for _ in range(2):
            graph.replay()
        value = tensor[0].item()
        wait_until(lambda: all(event.status == "ok" for event in commlens.events()))
        return value, commlens.events()[1:]

    replays = [("graph", "kernel", 2**20)] * 4 if env else []
    for value, events in nccl.run(job, env=env):
        assert value == 32
        fields = [(event.origin, event.timing, event.bytes) for event in events]
        assert fields == [("c10d", "launch", 2**20)] * 2 + replays


def test_work_goes_on_and_can_be_captured_while_an_op_is_stuck(nccl, tmp_path):
    def job(rank):
        tensor, other = connected(), torch.zeros(4, device="cuda")
        other += 0  # loading a kernel would wait for the stuck one
        streams = [torch.cuda.Stream() for _ in range(4)]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            other += 0
        if rank == 1:
            wait_until((tmp_path / "done").exists)
        work = dist.all_reduce(tensor, async_op=True)
        for stream in streams:
            with torch.cuda.stream(stream):
                other += 1
            stream.synchronize()
        with torch.cuda.stream(streams[0]):
            graph.capture_begin()
            other += 1
            time.sleep(0.3)
            graph.capture_end()
        (tmp_path / "done").touch()
        work.wait()
        graph.replay()
        return other[0].item(), nccl.events()[-1]

    value, event = nccl.run(job)[0]
    assert (value, event.timing) == (5, "device")
    assert event.end_ns - event.start_ns >= 300 * MS


def test_the_profiler_counts_device_time_once(nccl):
    if emulator.is_present():
        pytest.skip("the emulated GPU has no CUPTI")

    def job(rank):
        tensor = connected()
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, async_op=True).wait()
        averages = profiler.key_averages()
        assert "nccl" in averages.table()
        return {
            row.key: (row.count, row.self_device_time_total, row.device_time_total)
            for row in averages
        }

    rows, stock = nccl.run(job)[0], nccl.run(job, env={"COMMLENS_DISABLE": 1})[0]
    count, self_us, total_us = rows.pop("commlens::nccl:all_reduce [default]")
    assert (count, self_us) == (2, 0) and total_us > 0
    ncclish = [
        {key: row[0] for key, row in each.items() if "nccl" in key} for each in (rows, stock)
    ]
    assert ncclish[0] == ncclish[1]


def test_no_context_is_made_on_another_gpu(nccl):
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")

    def job(rank):
        dist.all_reduce(connected(), async_op=True).wait()
        return nccl.events()[-1].timing, torch._C._cuda_hasPrimaryContext(1 - rank)

    assert nccl.run(job) == [("device", False)] * 2


def test_the_plugin_adds_to_c10ds_events_and_sees_the_calls_that_bypass_it(nccl):
    def job(rank):
        tensor = connected()
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
        dist.group.WORLD._get_backend(tensor.device).allreduce([tensor]).wait()
        torch.cuda.synchronize()
        wait_until(lambda: {(e.status, e.timing) for e in commlens.events()} == {("ok", "kernel")})
        return commlens.events()

    for rank, events in enumerate(nccl.run(job, env=KERNELS)):
        assert [(event.op, event.origin, event.bytes) for event in events] == [
            ("all_reduce", "c10d", 2**20),
            ("recv" if rank else "send", "c10d", 2**20),
            ("all_reduce", "nccl", 2**20),
        ]
        assert all(event.channels >= 1 and event.end_ns > event.start_ns for event in events)
        assert events[0].algorithm in ("ring", "tree") and events[0].protocol


def test_after_an_all_to_all_a_stuck_op_is_still_pending(nccl):
    def job(rank):
        tensor = connected()
        dist.all_to_all_single(torch.empty_like(tensor), tensor)
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
        if rank == 1:
            return None
        dist.all_reduce(tensor, async_op=True)
        time.sleep(0.5)
        statuses = [event.status for event in commlens.events()]
        dist.distributed_c10d._abort_process_group()
        return statuses

    assert nccl.run(job, env=KERNELS)[0] == ["ok", "ok", "ok", "pending"]


def test_the_compute_stream_is_blocked_only_once_it_waits_for_a_side_stream(nccl):
    def job(rank):
        tensor, side = connected(), torch.cuda.Stream()
        with torch.profiler.record_function("Optimizer.step#SGD.step"):
            time.sleep(0.5 * rank)
        with torch.cuda.stream(side):
            dist.all_reduce(tensor)
        time.sleep(0.2)
        torch.cuda.current_stream().wait_stream(side)
        return nccl.events()[-1]

    event = nccl.run(job)[0]
    assert event.stream != 0 and event.blocked_start_ns - event.start_ns >= 190 * MS
    assert event.blocked_end_ns == event.end_ns


def test_the_proxy_says_which_peer_stopped(nccl):
    def job(rank):
        tensor = connected()
        if rank == 1:
            return None
        dist.all_reduce(tensor, async_op=True)
        stalled = wait_until(
            lambda: [
                (link.number, link.peer, link.steps_done < link.steps)
                for link in live._read().progress
                if (link.status, link.direction, link.waiting_for) == ("pending", "recv", "peer")
            ]
        )
        dist.distributed_c10d._abort_process_group()
        return set(stalled)

    assert nccl.run(job, env={"COMMLENS_NCCL_PLUGIN": "proxy"})[0] == {(1, 1, True)}


def test_a_host_that_waits_in_its_first_message_to_a_peer_names_that_peer(nccl, tmp_path):
    def job(rank):
        tensor = connected()
        if rank == 1:
            wait_until(lambda: commlens.load(tmp_path).events["dispatching"].any())
            found = wait_until(lambda: commlens.load(tmp_path).check(0.5).findings)
        exchange = dist.P2POp(dist.irecv if rank else dist.isend, tensor, 1 - rank)
        for work in dist.batch_isend_irecv([exchange]):
            work.wait()
        after = [(event.status, event.dispatching) for event in nccl.events()]
        return after, [(each.kind, each.ranks, each.waiting) for each in found] if rank else None

    pytest.importorskip("polars")
    (after, _), (_, findings) = nccl.run(job, env={"COMMLENS_DIR": tmp_path})
    assert findings == [("missing", (1,), (0,))]
    assert after == [("ok", False)] * 2
