"""The small job that `commlens doctor` runs on two ranks: `python -m` this, with its arguments.

Step 0 tries some ops. In the later steps rank 1 is a straggler, and at the end it is stuck.
"""

import json
import os
import signal
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import commlens
from commlens.backends import backend_of
from commlens.capture import settings
from commlens.workloads.options import PROBE_DELAY_S, PROBE_LIMIT_S, PROBE_STEPS, Place
from commlens.workloads.world import World, all_gather_flat, joined

_ELEMENTS = 2**16  # small enough to be quick on any backend
# Rank 0 waits this long in each timed op, so that a timer's own error is a small share of it.
_TIMED_OPS, _TIMED_DELAY_S = 5, 0.1
_WORK_S = 0.02  # of compute in each step, so that the straggler's delay is not all there is


def _try_ops(world: World) -> dict[str, Any]:
    """What each op should have given and did, and what was recorded of it."""

    def own() -> torch.Tensor:
        return torch.full((_ELEMENTS,), world.rank + 1.0, device=world.device)

    reduced, buffered, sent, message = own(), own(), own(), own()
    gathered = torch.zeros(2 * _ELEMENTS, device=world.device)
    dist.all_reduce(reduced)
    if work := dist.all_reduce(buffered, async_op=True):
        work.wait()
    all_gather_flat(gathered, own())
    dist.broadcast(sent, 0)
    dist.recv(message, 0) if world.rank else dist.send(message, 1)
    world.synchronize()
    means = [each.mean().item() for each in (reduced, buffered, gathered, sent, message)]
    ops = ["all_reduce", "all_reduce", "all_gather", "broadcast", "recv" if world.rank else "send"]
    events = commlens.events()
    return {
        "right": means == [3, 3, 1.5, 1, 1],
        "ops": ops,
        "recorded": [event.op for event in events if event.status == "ok" and event.end_ns],
        "timings": sorted({event.timing for event in events}),
    }


def _time_one(world: World, tensor: torch.Tensor) -> float:
    """Without commlens: by torch's own events on a GPU, and else by the clock."""
    if world.device.type != "cuda":
        began_s = time.perf_counter()
        dist.all_reduce(tensor)
        return time.perf_counter() - began_s
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record()
    dist.all_reduce(tensor)
    ended.record()
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1e3


def _compare_times(world: World, tensor: torch.Tensor) -> dict[str, float]:
    theirs_s = []
    for _ in range(_TIMED_OPS):
        time.sleep(_TIMED_DELAY_S * world.rank)
        theirs_s.append(_time_one(world, tensor))
    events = commlens.events()[-_TIMED_OPS:]
    ours_s = [((event.end_ns or 0) - (event.start_ns or 0)) / 1e9 for event in events]
    return {"ours_s": statistics.median(ours_s), "theirs_s": statistics.median(theirs_s)}


def _profiler_rows(world: World, tensor: torch.Tensor) -> list[str]:
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        dist.all_reduce(tensor)
        world.synchronize()
    return [row.key for row in profiler.key_averages() if row.key.startswith("commlens::")]


def straggle() -> None:
    time.sleep(PROBE_DELAY_S)


def get_stuck() -> None:
    time.sleep(PROBE_LIMIT_S)


def main(backend: str, directory: Path) -> None:
    signal.alarm(PROBE_LIMIT_S)  # in case the doctor is killed
    rank = (settings.launcher_place() or (0,))[0]
    if backend_of(backend).on_gpu and torch.cuda.device_count() < 2:
        # Two ranks can share a GPU if NCCL takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"doctor-{rank}", NCCL_IB_DISABLE="1")
    with joined(Place(rank, 2, rank, 2, str(directory / "store")), backend) as world:
        tensor = torch.zeros(_ELEMENTS, device=world.device)
        results = _try_ops(world) | _compare_times(world, tensor)
        results["rows"] = _profiler_rows(world, tensor)
        for _ in range(PROBE_STEPS):
            commlens.step()
            time.sleep(_WORK_S)
            if rank == 1:
                straggle()
            dist.all_reduce(tensor)
            world.synchronize()
        commlens.step()
        unfinished = directory / f"{rank}.part"
        unfinished.write_text(json.dumps(results))
        unfinished.rename(directory / f"{rank}.json")
        if rank == 1:
            get_stuck()
        dist.all_reduce(tensor)
        world.synchronize()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
