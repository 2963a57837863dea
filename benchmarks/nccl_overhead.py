"""What each recorder adds to a tiny NCCL op on the host, and in calls to the CUDA driver.

It runs under tests/emulator/with-emulator, as one rank whose peer is never late. torch's code is
real, but a call to the emulated driver does not cost what a real one does. The ops are launched
behind a kernel, as by a host that is ahead of its GPU, so the emulator's own thread is idle.

Time is the CPU time of the thread that launches the ops, which is what delays the next kernel.
Driver calls are those of all threads, direct or through the runtime, including the ones that only
ask for the current device or context. Fails unless commlens adds at most half the time that Flight
Recorder does with its timing on, and no more calls.
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from paired import Difference, Round, Rounds, measure, typical_us
from targets import require
from tiny_ops import at_depth

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

BASE, OURS, RIVAL = "no recorder", "commlens", "Flight Recorder"
OPS_IN_ROUND = 200
# What a round returns.
LAUNCH_NS, DRIVER_CALLS = range(2)


def set_up(arm: str, directory: str, options: argparse.Namespace) -> Round:
    os.environ.update(COMMLENS_DIR=directory, EMULATOR_ALONE="1")
    os.environ["COMMLENS_DISABLE"] = str(int(arm != OURS))
    if arm == RIVAL:
        os.environ.update(TORCH_NCCL_ENABLE_TIMING="1", TORCH_FR_BUFFER_SIZE="2000")
    else:
        os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    import torch
    import torch.distributed as dist

    import commlens
    from support import emulator

    emulator.join_alone()
    tensor = emulator.ones(1)
    ops: dict[str, Callable[[], object]] = {
        "all_reduce": lambda: dist.all_reduce(tensor),
        "async_all_reduce": lambda: dist.all_reduce(tensor, async_op=True).wait(),
    }
    op = ops[options.op]
    op()
    if arm == OURS:
        event = emulator.settled()[0]
        assert commlens.is_enabled() and event.stack, "the cost must include finding the stack"
        assert event.timing != "launch", "the cost must include the CUDA events"

    def launch() -> int:
        began_ns = time.thread_time_ns()
        for _ in range(OPS_IN_ROUND):
            op()
        return time.thread_time_ns() - began_ns

    def run_round() -> list[int]:
        compute = emulator.Kernel(duration_ns=0)
        launch_ns = at_depth(options.frames, launch)
        compute.release()
        torch.cuda.synchronize()
        return [launch_ns // OPS_IN_ROUND, emulator.counts().driver_calls]

    return run_round


def launch_times(rounds: Rounds) -> Rounds:
    return [[each[LAUNCH_NS]] for each in rounds]


def calls_per_op(rounds: Rounds) -> float:
    """Over all rounds, since other threads make an op's last calls after its own round."""
    calls = rounds[-1][DRIVER_CALLS] - rounds[0][DRIVER_CALLS]
    return calls / ((len(rounds) - 1) * OPS_IN_ROUND)


def added_by(arm: str, sets: list[Mapping[str, Rounds]]) -> tuple[Difference, float]:
    """The time and the driver calls that it adds to an op."""
    times = [Difference.between(launch_times(each[arm]), launch_times(each[BASE])) for each in sets]
    calls = [calls_per_op(each[arm]) - calls_per_op(each[BASE]) for each in sets]
    return Difference.over(times), statistics.median(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--sets", type=int, default=5, help="of fresh processes; 5 or more")
    parser.add_argument("--frames", type=int, default=40, help="on the caller's stack")
    parser.add_argument("--op", choices=("all_reduce", "async_all_reduce"), default="all_reduce")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        arms = {
            name: functools.partial(set_up, name, directory, options)
            for name in (BASE, OURS, RIVAL)
        }
        sets: list[Mapping[str, Rounds]] = [
            measure(arms, options.rounds) for _ in range(options.sets)
        ]
    base_us = typical_us([times for each in sets for times in launch_times(each[BASE])])
    base_calls = statistics.median(calls_per_op(each[BASE]) for each in sets)
    print(f"{options.op} takes {base_us:.1f} us, and {base_calls:.1f} driver calls")
    added = {name: added_by(name, sets) for name in (OURS, RIVAL)}
    for name, (cost, calls) in added.items():
        print(f"{name:17}{cost.median_us:+7.2f} us +-{cost.error_us:.2f}{calls:+7.1f} driver calls")
    (ours, our_calls), (rivals, rivals_calls) = added.values()
    print(f"{ours.median_us / rivals.median_us:.2f} x {RIVAL}'s time")
    require(
        {
            f"half the time that {RIVAL} adds": ours.median_us <= rivals.median_us / 2,
            f"no more driver calls than {RIVAL} adds": our_calls <= rivals_calls,
        }
    )


if __name__ == "__main__":
    main()
