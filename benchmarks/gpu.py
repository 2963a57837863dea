"""On NCCL: our durations beside the profiler's kernel times, and what we add to an op and a step.

Arguments: the backend, and any of durations, op and step. Fails if a median duration is off by more
than both 5% and 10 us, or if the median step is slower by more than 0.3%. Ranks that share a GPU
take turns on it, so with one the costs are of a single rank. On gloo it only rehearses.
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
from torch.profiler import profile

import commlens
from paired import Difference, Rounds, typical_us

SIZES_BYTES = (2**10, 2**20, 2**24)
REPEATS = 10
PAIRS, OPS_AT_ONCE = 100, 100
HEAD_START_CYCLES = 20_000_000  # so that the host is ahead of the GPU, as in training
MODES = {"device": "0", "kernel": "1"}  # by COMMLENS_NCCL_PLUGIN


ON_GPU = sys.argv[1:2] != ["gloo"]
DEVICE = "cuda" if ON_GPU else "cpu"
synchronize = getattr(torch, DEVICE).synchronize


def compare_durations(timing: str) -> bool:
    met = True
    for size_bytes in SIZES_BYTES:
        tensor = torch.zeros(size_bytes // 4, device=DEVICE)
        dist.all_reduce(tensor)
        synchronize()
        for async_op in (False, True):
            with profile() as profiler:
                for _ in range(REPEATS):
                    if ON_GPU:
                        torch.cuda._sleep(HEAD_START_CYCLES)
                    if work := dist.all_reduce(tensor, async_op=async_op):
                        work.wait()
                    synchronize()
            kernels = [
                e for e in profiler.events() if e.name.startswith(("ncclDevKernel", "gloo:"))
            ]
            true_us = [kernel.time_range.elapsed_us() for kernel in kernels]
            events = commlens.events()[-REPEATS:]
            met &= {event.timing for event in events} == {timing}
            error_us = statistics.median(
                abs((event.end_ns - event.start_ns) / 1e3 - us)
                for event, us in zip(events, true_us, strict=True)
            )
            kernel_us = statistics.median(true_us)
            met &= error_us <= max(0.05 * kernel_us, 10)
            op = f"{events[-1].timing:7}{'async' if async_op else 'sync':6}{size_bytes:>10} B"
            say(f"{op}  kernel {kernel_us:9.1f} us  off by {error_us:7.1f} us")
    return met


def added_by_recording(action: Callable[[], None]) -> tuple[Difference, float]:
    """With the microseconds that it takes without."""

    def time_ns(recorded: bool) -> int:
        commlens.enable() if recorded else commlens.disable()
        start_ns = time.perf_counter_ns()
        action()
        synchronize()
        return time.perf_counter_ns() - start_ns

    for _ in range(5):
        time_ns(True)
    times: dict[bool, Rounds] = {False: [], True: []}
    for pair in range(PAIRS):
        for recorded in (pair % 2 == 0, pair % 2 == 1):
            times[recorded].append([time_ns(recorded)])
    return Difference.between(times[True], times[False]), typical_us(times[False])


def compare_ops(timing: str) -> bool:
    tensor = torch.zeros(1, device=DEVICE)

    def ops() -> None:
        for _ in range(OPS_AT_ONCE):
            dist.all_reduce(tensor)

    added, bare_us = added_by_recording(ops)
    added_us, error_us, op_us = (
        us / OPS_AT_ONCE for us in (added.median_us, added.error_us, bare_us)
    )
    say(f"{timing:7}tiny all-reduce of {op_us:.1f} us: {added_us:+.1f} +-{error_us:.1f} us")
    return True


def compare_steps(timing: str) -> bool:
    width = 1024 if ON_GPU else 32
    layer = nn.TransformerEncoderLayer(width, nhead=16, dim_feedforward=4 * width, batch_first=True)
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 8).to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randn(8, width // 2, width, device=DEVICE)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    added, step_us = added_by_recording(step)
    share, error = added.median_us / step_us, added.error_us / step_us
    say(f"{timing:7}DDP step of {step_us / 1e3:.1f} ms: {share:+.2%} +-{error:.2%}")
    return share < 0.003


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def rank_main(
    rank: int, size: int, store: str, timing: str, compare: Callable[[str], bool]
) -> None:
    if ON_GPU:
        if size > torch.cuda.device_count():
            os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % torch.cuda.device_count())
    backend = sys.argv[1] if sys.argv[1:] else "nccl"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    if not compare(timing) and ON_GPU:
        open(f"{store}.missed", "w").close()
    dist.destroy_process_group()


def main() -> None:
    os.environ.update(COMMLENS_DEVICE_TIMING="1", NCCL_SOCKET_IFNAME="lo")
    apart = 2 if torch.cuda.device_count() > 1 else 1
    parts = {"durations": (compare_durations, 2), "op": (compare_ops, apart)}
    parts["step"] = compare_steps, apart
    missed = []
    for compare, size in (parts[name] for name in sys.argv[2:] or parts):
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
