"""On NCCL: our durations beside the profiler's kernel times, and what we add to a DDP step.

Fails if a median duration is off by more than both 5% and 10 us, or if the step is surely slower by
more than 0.3%. Ranks that share a GPU take turns on it, so with one the step has a single rank.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile

import commlens
from paired import Difference, Rounds, typical_us

SIZES_BYTES = (2**10, 2**20, 2**24)
REPEATS = 10
STEP_PAIRS = 100
HEAD_START_CYCLES = 20_000_000  # so that the host is ahead of the GPU, as in training
MODES = {"device": "0", "kernel": "1"}  # by COMMLENS_NCCL_PLUGIN


def compare_durations(timing: str) -> bool:
    met = True
    for size_bytes in SIZES_BYTES:
        tensor = torch.zeros(size_bytes // 4, device="cuda")
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
        for async_op in (False, True):
            with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
                for _ in range(REPEATS):
                    torch.cuda._sleep(HEAD_START_CYCLES)
                    if work := dist.all_reduce(tensor, async_op=async_op):
                        work.wait()
                    torch.cuda.synchronize()
            kernels = [
                event for event in profiler.events() if event.name.startswith("ncclDevKernel")
            ]
            true_us = [kernel.time_range.elapsed_us() for kernel in kernels]
            events = commlens.events()[-REPEATS:]
            assert {event.timing for event in events} == {timing}
            error_us = statistics.median(
                abs((event.end_ns - event.start_ns) / 1e3 - us)
                for event, us in zip(events, true_us, strict=True)
            )
            kernel_us = statistics.median(true_us)
            met &= error_us <= max(0.05 * kernel_us, 10)
            op = f"{timing:7}{'async' if async_op else 'sync':6}{size_bytes:>10} B"
            say(f"{op}  kernel {kernel_us:9.1f} us  off by {error_us:7.1f} us")
    return met


def compare_steps(timing: str) -> bool:
    layer = nn.TransformerEncoderLayer(1024, nhead=16, dim_feedforward=4096, batch_first=True)
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 8).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randn(8, 512, 1024, device="cuda")

    def step_ns(recorded: bool) -> int:
        commlens.enable() if recorded else commlens.disable()
        start_ns = time.perf_counter_ns()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter_ns() - start_ns

    for _ in range(5):
        step_ns(True)
    times: dict[bool, Rounds] = {False: [], True: []}
    for pair in range(STEP_PAIRS):
        for recorded in (pair % 2 == 0, pair % 2 == 1):
            times[recorded].append([step_ns(recorded)])
    added = Difference.between(times[True], times[False])
    step_us = typical_us(times[False])
    share, error = added.median_us / step_us, added.error_us / step_us
    say(f"{timing:7}DDP step of {step_us / 1e3:.1f} ms: {share:+.2%} +-{error:.2%}")
    return share - error < 0.003


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def rank_main(
    rank: int, size: int, store: str, timing: str, compare: Callable[[str], bool]
) -> None:
    if size > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=size)
    if not compare(timing):
        open(f"{store}.missed", "w").close()
    dist.destroy_process_group()


def main() -> None:
    os.environ.update(COMMLENS_DEVICE_TIMING="1", NCCL_SOCKET_IFNAME="lo")
    runs = [(compare_durations, 2), (compare_steps, min(2, torch.cuda.device_count()))]
    missed = []
    for compare, size in runs:
        for timing, plugin in MODES.items():
            os.environ["COMMLENS_NCCL_PLUGIN"] = plugin
            with tempfile.TemporaryDirectory() as directory:
                arguments = (size, f"{directory}/store", timing, compare)
                torch.multiprocessing.spawn(rank_main, arguments, nprocs=size)
                if os.path.exists(f"{directory}/store.missed"):
                    missed.append(f"{compare.__name__} with {timing} timing")
    if missed:
        sys.exit(f"target missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
