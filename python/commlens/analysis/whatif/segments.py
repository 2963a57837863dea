"""Cuts each rank's compute into segments that can be compared across ranks and steps."""

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Floats, Groups, Integers
from commlens.analysis.ops.calls import CallArrays
from commlens.analysis.whatif.graph import StepGraph
from commlens.analysis.whatif.peers import Peers
from commlens.analysis.whatif.simulator import Change
from commlens.analysis.whatif.work_table import WorkTable

MEDIAN = pl.col("x").median()
LOWER_MEDIAN = pl.col("x").quantile(0.5, "lower")


class ComputeSegments:
    """A segment is a rank's work up to a launch or the end of a step, whatever waits lie in it.

    `step_index` and `rank_index` are its row and column in the work table. Segments of one
    `position` should be equally long: they end at the same turn of the same line, on peer ranks.
    """

    def __init__(self, graph: StepGraph, table: WorkTable, peers: Peers, calls: CallArrays) -> None:
        closes = graph.launches | ~graph.waits
        ends = np.flatnonzero(closes)
        self.of_action: Integers = np.cumsum(closes) - closes
        self.work_s = Groups(self.of_action, len(ends)).sum(graph.work_s)
        whole_s = self.work_s[self.of_action]
        self._share = np.divide(graph.work_s, whole_s, out=closes * 1.0, where=whole_s > 0)
        self.step_index = table.steps.searchsorted(graph.step[ends])
        self.rank_index = table.process_indices.searchsorted(graph.process_index[ends])
        self.role = peers.role[self.rank_index]
        self.position = _positions(graph, ends, self.role, calls)
        self.across_peers = Groups.of(self.position, self.step_index)
        self.late_for = ends[_next_launches(graph.launches[ends], self.rank_index)]

    def __len__(self) -> int:
        return len(self.work_s)

    def spread(self, part_s: Floats, is_measured: Flags) -> Floats:
        """Gives the segments on which a part was not measured its share at their position."""
        positions = Groups.of(self.position)
        share = positions.sum(part_s) / positions.sum(self.work_s * is_measured).clip(1e-12)
        return np.where(is_measured, part_s, share[positions.ids] * self.work_s)

    def change(self, added_s: Floats) -> Change:
        """Shares what is added to each segment out among its actions."""
        return Change(work_s=added_s[self.of_action] * self._share)


def _positions(graph: StepGraph, ends: Integers, role: Integers, calls: CallArrays) -> Integers:
    # One collective may be called from another line on some ranks.
    first = np.where(calls.is_message[graph.call[ends]], ends, graph.operation[ends])
    line = np.where(graph.launches[ends], calls.line[graph.call[first]], -1)
    # Turns count from the step's end, since an evaluation before it may run the same lines.
    repeats = Groups.of(graph.step[ends], graph.process_index[ends], line)
    order = np.argsort(repeats.ids, kind="stable")
    turn = np.empty(len(ends), np.int64)
    turn[order] = np.cumsum(repeats.sizes)[repeats.ids[order]] - np.arange(len(ends))
    return Groups.of(role, line, turn).ids


def _next_launches(launches: Flags, rank_index: Integers) -> Integers:
    """For each segment, its rank's next that ends in a launch. After the last, the first."""
    rows = np.flatnonzero(launches)
    following = rows[rows.searchsorted(np.arange(len(launches))) % len(rows)]
    firsts = rows[Groups.of(rank_index[rows]).firsts]
    return np.where(rank_index[following] == rank_index, following, firsts[rank_index])


def over(keys: Integers, values: Floats, statistic: pl.Expr) -> Floats:
    """For each value `x`, a statistic of those with its key. It passes over NaN."""
    frame = pl.DataFrame({"key": keys, "x": values}, nan_to_null=True)
    return frame.select(statistic.over("key")).to_series().to_numpy()
