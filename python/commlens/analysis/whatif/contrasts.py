"""Picks the compute that a slowdown is about, and healthy compute to compare it with."""

from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Groups, Integers
from commlens.analysis.causes.spans import NEVER_NS, Spans
from commlens.analysis.whatif.graph import StepGraph
from commlens.analysis.whatif.segments import ComputeSegments

SAMPLED_RANKS = 8  # of each side, whose stacks are read. That is a whole host as a rule.


class SlowVsBaseline(NamedTuple):
    """Two sets of compute segments. What the slow ones do and the others don't is the cause."""

    slow: Flags
    baseline: Flags
    by_step: bool = False  # the two sides run other ops, so only their whole steps compare

    def spans(self, graph: StepGraph, segments: ComputeSegments) -> Spans:
        position, unit = segments.position, np.arange(len(segments))
        if self.by_step:
            position, unit = position * 0, Groups.of(segments.step_index, segments.rank_index).ids
        slow = _of_some_ranks(self.slow, segments.rank_index)
        comparable = self.baseline & np.isin(position, position[slow])
        baseline = _of_some_ranks(comparable, segments.rank_index)

        # A segment without any compute still counts as a baseline, through its launch.
        counts = (graph.work_s > 0) | (graph.launches & (segments.work_s == 0)[segments.of_action])
        rows = np.flatnonzero((slow | baseline)[segments.of_action] & counts)
        segment, launches = segments.of_action[rows], np.flatnonzero(graph.launches)
        following = launches[launches.searchsorted(rows).clip(max=len(launches) - 1)]
        is_own = (following >= rows) & (graph.process_index[following] == graph.process_index[rows])
        return pl.DataFrame(
            {
                "process_index": graph.process_index[rows],
                "start_ns": graph.free_ns[rows],
                "work_s": graph.work_s[rows],
                "launch_ns": np.where(is_own, graph.launch_ns[following], NEVER_NS),
                "slow": slow[segment],
                "unit": unit[segment],
                "position": position[segment],
            }
        )


def _of_some_ranks(chosen: Flags, rank_index: Integers) -> Flags:
    ranks = np.unique(rank_index[chosen])
    return chosen & np.isin(rank_index, ranks[:: len(ranks) // (SAMPLED_RANKS + 1) + 1])
