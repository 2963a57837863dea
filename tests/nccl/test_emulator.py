"""The emulated GPU itself, under torch and without commlens."""

import ctypes
import time

import pytest
import torch
import torch.distributed as dist

from support import emulator, ranks
from support.emulator import MS, Kernel, all_reduce, ones

pytestmark = pytest.mark.usefixtures("emulated")
LATENCY_NS = 50_000


def alone(job, **env):
    return emulator.run_alone(job, env=env, import_first=False)


def on_two_ranks(job, tmp_path):
    def joined(rank):
        torch.cuda.set_device(rank)
        ranks.join_world(rank, 2, tmp_path / "store", backend="nccl")
        return job(rank)

    return ranks.run_job(joined, 2, join=False, import_first=False)


def test_events_have_the_exact_times_of_a_streams_kernels():
    def job():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        gate = Kernel()
        emulator.set_slowness(1.5)
        start.record()
        torch.cuda._sleep(20 * MS)
        end.record()
        before = end.query()
        gate.release()
        end.synchronize()
        return before, start.elapsed_time(end), time.monotonic_ns() - gate.times[1]

    before, elapsed_ms, waited_ns = alone(job)
    assert (before, elapsed_ms) == (False, 30) and waited_ns >= 30 * MS


def test_a_full_launch_queue_blocks_the_host():
    def job():
        for _ in range(6):
            torch.cuda._sleep(50 * MS)
        return emulator.account()

    kernels = alone(job, EMULATOR_LAUNCH_QUEUE=3)
    assert kernels[4].launch_ns >= kernels[0].end_ns


@pytest.mark.parametrize(
    ("queues", "between", "overlaps"),
    [(8, "timed", True), (1, "plain", True), (1, "timed", False), (1, "kernel", False)],
)
def test_streams_that_share_a_hardware_queue_hold_each_other_up(queues, between, overlaps):
    def job():
        with torch.cuda.stream(torch.cuda.Stream()):
            long = Kernel(duration_ns=30 * MS)
            if between == "kernel":
                torch.cuda._sleep(1)
            else:
                torch.cuda.Event(enable_timing=between == "timed").record()
        torch.cuda._sleep(MS)
        time.sleep(0.01)
        long.release()
        torch.cuda.synchronize()
        return emulator.account()[-1].end_ns < long.times[1]

    assert alone(job, CUDA_DEVICE_MAX_CONNECTIONS=queues) == overlaps


def test_kernels_compute_what_the_cpus_do():
    def trained(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        for batch in torch.randn(3, 4, 8).to(device):
            torch.cat([model(batch), batch]).square().sum().backward()
            optimizer.step()
        return model[0].weight.tolist()

    on_gpu, on_cpu = alone(lambda: (trained("cuda"), trained("cpu")))
    assert on_gpu == on_cpu


def test_a_graph_runs_at_each_replay_and_not_at_its_capture():
    def job():
        all_reduce()
        tensor = ones(1)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(tensor.add_(1), async_op=True).wait()
        values = [tensor.item()]
        for _ in range(2):
            graph.replay()
            values.append(tensor.item())
        return values

    assert alone(job) == [1, 4, 10]


def work_on_a_stream_that_never_joins():
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(1)


@pytest.mark.parametrize(
    "mistake",
    [lambda: torch.cuda.default_stream().query(), work_on_a_stream_that_never_joins],
    ids=["query", "unjoined"],
)
def test_what_cuda_forbids_breaks_a_capture(mistake):
    def job():
        with pytest.raises(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
            mistake()
        return emulator.counts().broken_captures

    assert alone(job) == 1


def test_a_cuda_error_reaches_torch():
    def job():
        ones(1)
        emulator.set_errors(fault=700)
        with pytest.raises(RuntimeError, match="CUDA error"):
            torch.cuda.synchronize()
        emulator.set_errors()
        return True

    assert alone(job)


def test_an_op_waits_for_its_last_rank_and_then_takes_its_slowest_links_time(tmp_path):
    def job(rank):
        tensor = ones(10_000) + rank
        dist.all_reduce(tensor)
        if rank == 1:
            emulator.set_link(0.001)
            torch.cuda._sleep(50 * MS)
        dist.all_reduce(tensor)
        return tensor[-1].item(), emulator.account()[-1]

    (first, early), (second, late) = on_two_ranks(job, tmp_path)
    assert first == second == 6
    began_ns = max(early.start_ns, late.start_ns)
    assert early.end_ns == late.end_ns == pytest.approx(began_ns + LATENCY_NS + 40 * MS, abs=1000)


def test_set_up_and_the_first_message_to_a_peer_block_the_host(tmp_path):
    def job(rank):
        times_ns = []
        message = lambda: dist.batch_isend_irecv(  # noqa: E731
            [dist.P2POp(dist.isend if rank else dist.irecv, ones(4), 1 - rank)]
        )
        for launch in (all_reduce, message):
            time.sleep(0.2 * rank)
            called_ns = time.monotonic_ns()
            launch()
            times_ns.append(called_ns if rank else time.monotonic_ns())
        return times_ns

    returned, peer_called = on_two_ranks(job, tmp_path)
    assert all(ours >= theirs for ours, theirs in zip(returned, peer_called, strict=True))


def test_an_op_over_a_dead_link_ends_only_by_an_abort(tmp_path):
    def job(rank):
        all_reduce()
        torch.cuda.synchronize()
        if rank == 1:
            emulator.set_link(0)
        all_reduce()
        time.sleep(0.3)
        was_done = torch.cuda.current_stream().query()
        dist.distributed_c10d._abort_process_group()
        torch.cuda.synchronize()
        return was_done

    assert on_two_ranks(job, tmp_path) == [False, False]


def test_a_communicator_can_be_aborted_again_as_torchs_watchdog_does():
    assert alone(lambda: ctypes.CDLL(None).ncclCommAbort(None)) == 0
