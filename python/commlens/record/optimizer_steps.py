"""Tells a job's steps from those of its optimizers, for the analysis and for the job's own process.

A round is the optimizer steps that follow each other with no forward pass between them.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlens.record.column import Column, Integers


class Rounds(NamedTuple):
    """The last optimizer step of each of a process's rounds."""

    number: Integers
    optimizer: Integers
    end_ns: Integers


def rounds_of(ranges: NDArray[Any]) -> Rounds:
    """Takes a record's ranges, as they ended."""
    steps = ranges[ranges["optimizer"] != 0]
    # Setting a model up can count as one forward pass.
    rounds = steps["round" if steps["round"].max(initial=0) > 1 else "op_round"]
    last = np.diff(rounds, append=-1) != 0
    return Rounds(rounds[last], steps["optimizer"][last].astype(np.int64), steps["end_ns"][last])


def number_steps(rounds: Rounds) -> tuple[NDArray[np.bool_], Integers]:
    """Returns which of the rounds end a step, and the numbers of those steps."""
    ends_step = _ends_step(rounds.optimizer)
    # The rounds that a full record has dropped are taken to have been like the others.
    dropped = round(max(int(rounds.number[0]) - 1, 0) * float(ends_step.mean()))
    return ends_step, dropped + np.arange(np.count_nonzero(ends_step))


def steps_at(rounds: Rounds, launch_ns: Integers) -> Column:
    """The steps in which a process launched these ops. One round is too few to tell steps by."""
    if len(rounds.number) < 2:
        return Column.null(len(launch_ns))
    ends_step, steps = number_steps(rounds)
    return Column.full(steps[0] + rounds.end_ns[ends_step].searchsorted(launch_ns))


def _ends_step(optimizer: Integers) -> NDArray[np.bool_]:
    """By round. Optimizers that take turns, as a GAN's or ZeRO's do, make one step together."""
    ends = np.ones(len(optimizer), np.bool_)
    if (optimizer == optimizer[0]).all():
        return ends
    order: list[int] = optimizer.tolist()
    lasts = {each: index for index, each in enumerate(order)}
    seen, stepped = set(), set()
    for index, (one, following) in enumerate(itertools.pairwise(order)):
        seen.add(one)
        stepped.add(one)
        replaced = lasts[one] == index and following not in seen
        ends[index] = following in stepped or replaced
        if ends[index]:
            stepped.clear()
    return ends
