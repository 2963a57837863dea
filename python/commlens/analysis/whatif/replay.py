"""Replays a graph with its work and transfers changed, by finding its longest paths."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlens.analysis.arrays import Flags, Floats, Groups, Integers, stable_order
from commlens.analysis.whatif.graph import Graph
from commlens.analysis.whatif.sampling import Sample

_CELLS = 8_000_000  # of edges times changes, in one pass


@dataclass(frozen=True)
class Change:
    """What is added to each row of a graph. A transfer of -inf takes the op away."""

    work_s: Floats | float = 0
    transfer_s: Floats | float = 0

    def __add__(self, other: "Change") -> "Change":
        return Change(self.work_s + other.work_s, self.transfer_s + other.transfer_s)


class Replay:
    """The nodes are instants: a rank comes to an action, an op has all its ranks, an op ends on one
    rank, a rank leaves a wait. An edge says how long after one instant another is at the earliest.
    """

    def __init__(self, graph: Graph, sample: Sample) -> None:
        names = ["block", "step", "process_index", "launches", "waits", "free_since"]
        block, step, process_index, launches, waits, free_since = (
            graph[name].to_numpy() for name in names
        )
        self._work_s, self._transfer_s = graph["work_s"].to_numpy(), graph["transfer_s"].to_numpy()
        count = len(graph)
        opens = (np.diff(process_index, prepend=-1) != 0) | (np.diff(block, prepend=-1) != 0)
        source, target, takes, fixed_s = _edges(graph, opens)
        level = _levels(source, target, 4 * count + 1)
        # Numbered by level, a level's nodes and the edges into them are each one slice.
        reached = np.flatnonzero(level >= 0)
        reached = reached[stable_order(level[reached].astype(np.int64))]
        number = np.full(len(level), -1, np.int32)
        number[reached] = np.arange(len(reached))
        order = np.argsort(number[target], kind="stable")[(number[target] < 0).sum() :]
        self._source, self._takes = number[source[order]], takes[order]
        self._fixed_s = fixed_s[order]
        self._first_edge = number[target[order]].searchsorted(np.arange(len(reached) + 1))
        self._levels = np.flatnonzero(np.diff(level[reached], append=-1)) + 1

        closes = np.flatnonzero(~launches & ~waits)
        self._closes, self._steps = number[closes], Groups.of(step[closes])
        self._opens_block = np.diff(sample.block, prepend=-1) != 0
        self._starts_s = Groups.of(block[opens]).max(free_since[opens])
        self._weight = sample.weight
        until = graph["until"].to_numpy()[closes]
        self.recorded_s = self._mean_step_s(until)

    def step_s(self, changes: Sequence[Change]) -> Floats:
        """The mean step after each change. NaN if ops wait for each other in a circle."""
        at_once = max(_CELLS // len(self._source), 1)
        batches = (changes[first : first + at_once] for first in range(0, len(changes), at_once))
        ends_s = itertools.chain.from_iterable(self._run(batch).T for batch in batches)
        return np.array([self._mean_step_s(each) for each in ends_s])

    def _run(self, changes: Sequence[Change]) -> Floats:
        """When each rank ends each step, by change."""
        takes_s = np.empty((len(self._takes), len(changes)))
        for column, change in enumerate(changes):
            work_s = np.maximum(self._work_s + change.work_s, 0)
            lengths_s = np.concatenate([work_s, self._transfer_s + change.transfer_s, [0]])
            takes_s[:, column] = lengths_s[self._takes] + self._fixed_s
        times_s = np.zeros((len(self._first_edge), len(changes)))
        times_s[-1] = np.nan
        source, first_edge = self._source, self._first_edge
        for low, high in itertools.pairwise(self._levels.tolist()):
            edges = slice(first_edge[low], first_edge[high])
            reach_s = times_s.take(source[edges], axis=0)
            reach_s += takes_s[edges]
            np.maximum.reduceat(reach_s, first_edge[low:high] - edges.start, out=times_s[low:high])
        return times_s.take(self._closes, axis=0)

    def _mean_step_s(self, ends_s: Floats) -> float:
        """A step is over when its last rank has ended it."""
        if np.isnan(ends_s).any():
            return np.nan
        over_s = self._steps.max(ends_s)
        began_s = np.roll(over_s, 1)
        began_s[self._opens_block] = self._starts_s
        return float(np.average(over_s - began_s, weights=self._weight))


def _edges(graph: Graph, opens: Flags) -> list[NDArray[Any]]:
    """From, to, which of the works and transfers each takes, and the time that is fixed."""
    launches, waits, lag_s, free_since, last = (
        graph[name].to_numpy() for name in ("launches", "waits", "lag_s", "free_since", "last")
    )
    launch, operation, needs, behind = (
        graph[name].to_numpy().astype(np.int32)
        for name in ("launch", "operation", "needs", "behind")
    )
    count = len(graph)
    row, none_s = np.arange(count, dtype=np.int32), np.zeros(count)
    come, gathered, ended = row, count + row + operation, 2 * count + row
    leave = np.where(waits, 3 * count + row, row)
    before = np.where(opens, np.int32(4 * count), np.roll(leave, 1))
    needed = np.where(last, gathered, row + needs)
    work, transfer, nothing = row, count + row, 2 * count + 0 * row
    edges = [  # after which rows have one
        (np.ones(count, np.bool_), before, come, work, np.where(opens, free_since, 0)),
        (launches, come, gathered, nothing, none_s),
        (launches, needed, ended, transfer, none_s),
        (behind != 0, ended + behind, ended, transfer, none_s),
        (waits, come, leave, nothing, lag_s),
        (waits & launches[row + launch], ended + launch, leave, nothing, lag_s),
    ]
    return [np.concatenate([edge[part][edge[0]] for edge in edges]) for part in range(1, 5)]


def _levels(source: Integers, target: Integers, nodes: int) -> NDArray[np.int32]:
    """The most edges on a path from the last node to each; -1 for those that it doesn't reach."""
    targets = target[np.argsort(source, kind="stable")]
    leaving = np.bincount(source, minlength=nodes)
    ends, awaited = np.cumsum(leaving), np.bincount(target, minlength=nodes)
    level, claim = np.full(nodes, -1, np.int32), np.zeros(nodes, np.int32)
    ready = np.array([nodes - 1])
    for depth in itertools.count():
        if not len(ready):
            break
        level[ready] = depth
        counts = leaving[ready]
        sums = counts.cumsum()
        reached = targets[np.arange(sums[-1]) + (ends[ready] - sums).repeat(counts)]
        np.subtract.at(awaited, reached, 1)
        reached = reached[awaited[reached] == 0]
        claim[reached] = places = np.arange(len(reached))  # one of its edges claims each node
        ready = reached[claim[reached] == places]
    return level
