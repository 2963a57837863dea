"""Differences of a microsecond, measured on a noisy machine.

Each arm is a process of its own, since a recorder can't be taken out of one. All are pinned to the
same core and take turns in a shuffled order, so that whatever disturbs a round disturbs every arm.
"""

import contextlib
import gc
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection

Round = Callable[[], list[int]]
"""Runs one round, and returns the nanoseconds of each op."""
Rounds = list[list[int]]


@dataclass(frozen=True)
class Difference:
    median_us: float
    error_us: float  # half the width of the median's 95% confidence interval

    @classmethod
    def between(cls, arm: Rounds, base: Rounds) -> "Difference":
        means_ns = (map(statistics.fmean, rounds) for rounds in (arm, base))
        pairs = sorted(ours - theirs for ours, theirs in zip(*means_ns, strict=True))
        middle, reach = len(pairs) // 2, round(0.98 * len(pairs) ** 0.5)
        width = pairs[min(middle + reach, len(pairs) - 1)] - pairs[max(middle - reach, 0)]
        return cls(statistics.median(pairs) / 1e3, width / 2e3)

    @classmethod
    def over(cls, sets: list["Difference"]) -> "Difference":
        """Where its code and data happen to lie makes one process faster than the next."""
        medians_us = [each.median_us for each in sets]
        freedom = len(sets) - 1
        students_t = 1.96 + 2.4 / freedom + 3 / freedom**2  # within 1% from five sets on
        error_us = students_t * statistics.stdev(medians_us) / len(sets) ** 0.5
        return cls(statistics.fmean(medians_us), error_us)


def typical_us(rounds: Rounds) -> float:
    return statistics.median(map(statistics.fmean, rounds)) / 1e3


def timed(action: Callable[[], object], repeats: int) -> list[int]:
    times_ns = [0] * repeats
    for index in range(repeats):
        began_ns = time.perf_counter_ns()
        action()
        times_ns[index] = time.perf_counter_ns() - began_ns
    return times_ns


def _serve(set_up: Callable[[], Round], core: int, pipe: Connection) -> None:
    os.sched_setaffinity(0, {core})
    run_round = set_up()
    gc.disable()
    with contextlib.suppress(EOFError):
        while pipe.recv():
            pipe.send(run_round())


@contextlib.contextmanager
def _arm(set_up: Callable[[], Round], core: int) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(set_up, core, theirs))
    process.start()
    theirs.close()
    with ours:
        yield ours
    process.join()


def measure(arms: Mapping[str, Callable[[], Round]], rounds: int) -> dict[str, Rounds]:
    """With one set of processes."""
    core = max(os.sched_getaffinity(0))
    warm_up = 10
    times: dict[str, Rounds] = {name: [] for name in arms}
    shuffler = random.Random(0)
    with contextlib.ExitStack() as stack:
        pipes = {name: stack.enter_context(_arm(set_up, core)) for name, set_up in arms.items()}
        for _ in range(warm_up + rounds):
            for name in shuffler.sample(list(arms), len(arms)):
                pipes[name].send(True)
                times[name].append(pipes[name].recv())
    return {name: values[warm_up:] for name, values in times.items()}
