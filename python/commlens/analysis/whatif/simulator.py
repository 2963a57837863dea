"""Replays a step graph with its work and transfers changed, by finding its longest paths."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlens.analysis.arrays import Flags, Floats, Groups, Integers, stable_order
from commlens.analysis.whatif.graph import StepGraph
from commlens.analysis.whatif.sampling import Sample

_CELLS = 8_000_000  # of edges times changes in one pass, which keeps a pass to 64 MB
_TOUCHING_S = 1e-6  # two parts of a path with less between them are one


@dataclass(frozen=True)
class Change:
    """What is added to each row of a graph. A transfer of -inf takes the op away."""

    work_s: Floats | float = 0
    transfer_s: Floats | float = 0
    # A factor for the time in which the busiest rank waits for ranks of other roles. That is a
    # pipeline's filling and draining, which takes as long as one microbatch does.
    bubble: float = 1

    @staticmethod
    def without(ops: Flags) -> "Change":
        return Change(transfer_s=np.where(ops, -np.inf, 0))

    def __add__(self, other: "Change") -> "Change":
        return Change(
            self.work_s + other.work_s,
            self.transfer_s + other.transfer_s,
            self.bubble * other.bubble,
        )


class PathPart(NamedTuple):
    """A part of a critical path, in which a rank computes or a transfer is under way."""

    rank: int
    from_s: float
    to_s: float
    is_transfer: bool


class StepSimulator:
    """Says how long a job's steps would take after a change, and what decides their length.

    The nodes are instants: a rank reaches an action, an op has all its ranks, an op ends on one
    rank, a rank leaves a wait. An edge says how long after one instant another is at the earliest.
    """

    def __init__(
        self, graph: StepGraph, sample: Sample, crosses_roles: Flags | bool = False
    ) -> None:
        """`crosses_roles` marks the rows whose waits a change of the bubble scales."""
        self._graph = graph
        opens = np.diff(graph.process_index, prepend=-1) != 0
        opens |= np.diff(graph.block, prepend=-1) != 0
        source, target, takes, fixed_s = _edges(graph, opens)
        level = _levels(source, target, 4 * len(graph) + 1)
        # Numbered by level, a level's nodes and the edges into them are each one slice.
        reached = np.flatnonzero(level >= 0)
        self._nodes = reached = reached[stable_order(level[reached].astype(np.int64))]
        number = np.full(len(level), -1, np.int32)
        number[reached] = np.arange(len(reached))
        order = np.argsort(number[target], kind="stable")[(number[target] < 0).sum() :]
        self._source, self._takes = number[source[order]], takes[order]
        self._fixed_s = fixed_s[order]
        self._first_edge = number[target[order]].searchsorted(np.arange(len(reached) + 1))
        self._levels = np.flatnonzero(np.diff(level[reached], append=-1)) + 1

        self._waits = waits = np.flatnonzero(graph.waits)
        self._comes, self._leaves = number[waits], number[3 * len(graph) + waits]
        share = sample.weight[sample.steps.searchsorted(graph.step)] / sample.weight.sum()
        self._waiting_ranks = Groups.of(graph.process_index[waits])
        self._in_bubble = (share * crosses_roles)[waits]

        closes = np.flatnonzero(~graph.launches & ~graph.waits)
        self._closes, self._step = number[closes], graph.step[closes]
        self._steps, self._weight = Groups.of(self._step), sample.weight
        self._opens_block = np.diff(sample.block, prepend=-1) != 0
        self._starts_s = Groups.of(graph.block[opens]).max(graph.free_since[opens])
        self.recorded_s = self._mean_step_s(graph.until[closes])

    def step_s(self, changes: Sequence[Change]) -> Floats:
        """The mean step after each change. NaN if ops wait for each other in a circle."""
        at_once = max(_CELLS // len(self._source), 1)
        steps_s = []
        for first in range(0, len(changes), at_once):
            batch = changes[first : first + at_once]
            for change, times_s in zip(batch, self._run(self._lengths_s(batch)), strict=True):
                step_s = self._mean_step_s(times_s[self._closes])
                if change.bubble != 1:
                    step_s += (change.bubble - 1) * self._bubble_s(change, times_s)
                steps_s.append(step_s)
        return np.array(steps_s)

    def waits_s(self, change: Change) -> Floats:
        """By row, how long it waits for other ranks after a change."""
        waits_s = np.zeros(len(self._graph))
        waits_s[self._waits] = self._for_peers_s(change, self._run(self._lengths_s([change]))[0])
        return waits_s

    def _for_peers_s(self, change: Change, times_s: Floats) -> Floats:
        graph, waits = self._graph, self._waits
        transfer_s = (graph.transfer_s + change.transfer_s).clip(0)[graph.launch[waits]]
        waited_s = times_s[self._leaves] - times_s[self._comes]
        return np.asarray((waited_s - graph.lag_s[waits] - transfer_s).clip(0))

    def _bubble_s(self, change: Change, times_s: Floats) -> float:
        """Per step, on the rank that waits least."""
        waits_s = self._for_peers_s(change, times_s)
        ranks = self._waiting_ranks
        busiest = ranks.sum(waits_s).argmin()
        return float(ranks.sum(waits_s * self._in_bubble)[busiest])

    def critical_path(self, step: int, ranks: Integers) -> list[PathPart] | None:
        """The longest path through the block of a step, up to that step's end.

        `ranks` are by process, and the times are on the window's clock. None if ops wait
        for each other in a circle.
        """
        graph, (lengths_s, times_s) = self._graph, self._unchanged
        closes = self._closes[self._step == step]
        if np.isnan(times_s[closes]).any():
            return None
        node = int(closes[times_s[closes].argmax()])
        path: list[PathPart] = []
        while node:
            edges = slice(*self._first_edge[node : node + 2])
            edge = edges.start + (times_s[self._source[edges]] + lengths_s[edges]).argmax()
            instant, row = divmod(int(self._nodes[node]), len(graph))
            to_s, node = graph.origin_s[row] + times_s[node], int(self._source[edge])
            length_s = lengths_s[edge] if instant else graph.work_s[row]
            part = PathPart(
                int(ranks[graph.process_index[row]]), to_s - length_s, to_s, instant > 0
            )
            if path and _touch(part, path[-1]):
                path[-1] = path[-1]._replace(from_s=part.from_s)
            elif length_s > 0:
                path.append(part)
        return path[::-1]

    @cached_property
    def _unchanged(self) -> tuple[Floats, Floats]:
        """The length of each edge and the time of each node."""
        lengths_s = self._lengths_s([Change()])
        return lengths_s[0], self._run(lengths_s)[0]

    def _lengths_s(self, changes: Sequence[Change]) -> Floats:
        """By change, the length of each edge."""
        lengths_s, graph = np.empty((len(changes), len(self._takes))), self._graph
        for own_s, change in zip(lengths_s, changes, strict=True):
            work_s = np.maximum(graph.work_s + change.work_s, 0)
            parts_s = np.concatenate([work_s, graph.transfer_s + change.transfer_s, [0]])
            np.add(parts_s.take(self._takes), self._fixed_s, out=own_s)
        return lengths_s

    def _run(self, lengths_s: Floats) -> Floats:
        """By change, the time of each node. The last stands for nodes that are not reached."""
        times_s = np.zeros((len(lengths_s), len(self._first_edge)))
        times_s[:, -1] = np.nan
        source, first_edge = self._source, self._first_edge
        for low, high in itertools.pairwise(self._levels.tolist()):
            edges = slice(first_edge[low], first_edge[high])
            reach_s = times_s.take(source[edges], axis=1)
            reach_s += lengths_s[:, edges]
            firsts = first_edge[low:high] - edges.start
            np.maximum.reduceat(reach_s, firsts, axis=1, out=times_s[:, low:high])
        return times_s

    def _mean_step_s(self, ends_s: Floats) -> float:
        """A step is over when its last rank has ended it."""
        if np.isnan(ends_s).any():
            return np.nan
        over_s = self._steps.max(ends_s)
        began_s = np.roll(over_s, 1)
        began_s[self._opens_block] = self._starts_s
        return float(np.average(over_s - began_s, weights=self._weight))


def _touch(earlier: PathPart, later: PathPart) -> bool:
    alike = (earlier.rank, earlier.is_transfer) == (later.rank, later.is_transfer)
    return alike and later.from_s - earlier.to_s < _TOUCHING_S


def _edges(graph: StepGraph, opens: Flags) -> list[NDArray[Any]]:
    """For each edge: its source, its target, the work or transfer it takes, and its fixed time."""
    launch, operation, needs, behind, follows = (
        rows.astype(np.int32)
        for rows in (graph.launch, graph.operation, graph.needs, graph.behind, graph.follows)
    )
    count, launches, waits = len(graph), graph.launches, graph.waits
    row, none_s = np.arange(count, dtype=np.int32), np.zeros(count)
    come, gathered, ended = row, count + operation, 2 * count + row
    leave = np.where(waits, 3 * count + row, row)
    before = np.where(opens, np.int32(4 * count), np.roll(leave, 1))
    needed = np.where(graph.needs_all, gathered, needs)
    work, transfer, nothing = row, count + row, 2 * count + 0 * row
    edges = [  # each begins with the rows that have such an edge
        (np.ones(count, np.bool_), before, come, work, np.where(opens, graph.free_since, 0)),
        (launches, come, gathered, nothing, none_s),
        (follows != row, ended[follows], gathered, nothing, graph.follows_s),
        (launches, needed, ended, transfer, none_s),
        (behind != row, ended[behind], ended, transfer, none_s),
        (waits, come, leave, nothing, graph.lag_s),
        (waits & launches[launch], ended[launch], leave, nothing, graph.lag_s),
    ]
    return [np.concatenate([edge[part][edge[0]] for edge in edges]) for part in range(1, 5)]


def _levels(source: Integers, target: Integers, nodes: int) -> NDArray[np.int32]:
    """The most edges on a path from the last node to each; -1 for those that it doesn't reach.

    For a sample's 400,000 nodes this takes 0.05 s, and networkx's topological_generations 2.6 s.
    """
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
