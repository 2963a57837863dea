"""What each recorder adds to one tiny all-reduce on Gloo. Fails unless ours is the cheapest."""

import argparse
import contextlib
import functools
import os
import statistics
import sys
import tempfile
import time

from paired import Difference, Round, measure

OPS_PER_ROUND = 200
BASE, OURS, RIVAL = "no recorder", "commlens", "Flight Recorder"


def set_up(arm: str, directory: str, async_op: bool) -> Round:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["COMMLENS_DIR"] = directory
    if arm != RIVAL:
        os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # it is on by default
    import torch
    import torch.distributed as dist

    if arm.startswith(OURS):
        import commlens

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tensor = torch.zeros(1)
    dist.all_reduce(tensor)
    if arm.startswith(OURS):
        assert commlens.events()[0].site, "the cost must include finding the call site"
    if arm.endswith("disabled"):
        commlens.disable()

    def run_round() -> float:
        profiled = arm == "torch.profiler with shapes"
        with torch.profiler.profile(record_shapes=True) if profiled else contextlib.nullcontext():
            start_ns = time.perf_counter_ns()
            for _ in range(OPS_PER_ROUND):
                if work := dist.all_reduce(tensor, async_op=async_op):
                    work.wait()
            return (time.perf_counter_ns() - start_ns) / OPS_PER_ROUND

    return run_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--async-op", action="store_true", help="launch and wait apart")
    options = parser.parse_args()

    names = [BASE, f"{BASE}, again", f"{OURS}, disabled", OURS, RIVAL, "torch.profiler with shapes"]
    with tempfile.TemporaryDirectory() as directory:
        arms = {
            name: functools.partial(set_up, name, directory, options.async_op) for name in names
        }
        times = measure(arms, options.rounds)
    added = {name: Difference.between(times[name], times[BASE]) for name in names[1:]}

    print(f"{BASE:28}{statistics.median(times[BASE]) / 1e3:6.2f} us an op")
    for name, cost in added.items():
        ratio = cost.median_us / added[RIVAL].median_us
        print(f"{name:28}{cost.median_us:+6.2f} us +-{cost.error_us:.2f}  {ratio:5.2f} x {RIVAL}")
    if added[OURS].median_us >= added[RIVAL].median_us:
        sys.exit(f"{OURS} costs no less than {RIVAL}")


if __name__ == "__main__":
    main()
