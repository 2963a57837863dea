"""What each recorder adds to one tiny op on Gloo.

For a plain all-reduce, fails unless commlens adds at most a third of what Flight Recorder does, and
of what torch.profiler does. Its sampler is on.
"""

import argparse
import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from paired import Difference, Round, measure, timed, typical_us
from targets import require
from tiny_ops import OPS, at_depth, tiny_op

BASE, OURS, RIVAL, PROFILER = "no recorder", "commlens", "Flight Recorder", "torch.profiler"
DISABLED = f"{OURS}, disabled"


@contextlib.contextmanager
def meanwhile(action: Callable[[], object]) -> Iterator[None]:
    """Calls it over and over on another thread."""
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def write_back(directory: str) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for path in Path(directory).glob("rank-*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    threading.Event().wait(0.1)


def set_up(arm: str, directory: str, options: argparse.Namespace) -> Round:
    os.environ["COMMLENS_DIR"] = directory
    os.environ["KINETO_LOG_LEVEL"] = "6"  # or it prints two lines for each profile
    if arm != RIVAL:
        os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # it is on by default
    if arm.startswith(OURS):
        import commlens
    import torch

    op = tiny_op(options.op)
    op()
    if arm.startswith(OURS):
        assert commlens.events()[0].stack, "the cost must include finding the stack"
    if arm == DISABLED:
        commlens.disable()

    def run_round() -> list[int]:
        with contextlib.ExitStack() as stack:
            if arm == PROFILER:
                stack.enter_context(torch.profiler.profile(record_shapes=True))
            if options.busy_thread:
                stack.enter_context(meanwhile(lambda: None))
            return at_depth(options.frames, lambda: timed(op, 10 if options.busy_thread else 200))

    return run_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--sets", type=int, default=12, help="of fresh processes; 5 or more")
    parser.add_argument("--frames", type=int, default=40, help="on the caller's stack")
    parser.add_argument("--op", choices=OPS, default=OPS[0])
    parser.add_argument("--write-back", action="store_true", help="flush ten times a second")
    parser.add_argument("--busy-thread", action="store_true", help="which contends for the GIL")
    options = parser.parse_args()

    names = [BASE, f"{BASE}, again", DISABLED, OURS, RIVAL, PROFILER]
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        if options.write_back:
            stack.enter_context(meanwhile(lambda: write_back(directory)))
        arms = {name: functools.partial(set_up, name, directory, options) for name in names}
        sets = [measure(arms, options.rounds) for _ in range(options.sets)]
    times = {name: [each for times in sets for each in times[name]] for name in names}
    added = {
        name: Difference.over([Difference.between(times[name], times[BASE]) for times in sets])
        for name in names
    }

    base_us = typical_us(times[BASE])
    print(f"{options.op} takes {base_us:.2f} us")
    for name, cost in added.items():
        tail_us = np.quantile(times[name], 0.999) / 1e3
        print(f"{name:22}{cost.median_us:+7.2f} us +-{cost.error_us:.2f}   p99.9 {tail_us:.0f} us")
    if options.op == OPS[0] and not options.write_back and not options.busy_thread:
        ratios = [added[OURS].median_us / added[name].median_us for name in (RIVAL, PROFILER)]
        disabled = added[DISABLED].median_us / base_us
        print(f"{ratios[0]:.2f} x {RIVAL}, {ratios[1]:.2f} x {PROFILER}; disabled {disabled:.1%}")
        require(
            {
                f"a third of what {name} adds": added[OURS].median_us <= added[name].median_us / 3
                for name in (RIVAL, PROFILER)
            }
        )


if __name__ == "__main__":
    main()
