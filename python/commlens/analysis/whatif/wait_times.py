"""Splits the time in which a rank doesn't compute into transfers, and waiting for other ranks."""

from typing import NamedTuple

import numpy as np

from commlens.analysis.arrays import Floats, Groups, non_overlapping_duration
from commlens.analysis.whatif.graph import StepGraph


class WaitTimes(NamedTuple):
    """By the row of the graph that launches an op, how long that op held its rank up."""

    transfer_s: Floats  # with all of the wait, if the op's peers are not on record
    for_peers_s: Floats


def wait_times(graph: StepGraph) -> WaitTimes:
    # A stretch in which a rank waits for several ops counts for the one that held it up first.
    ranks = Groups.of(graph.block, graph.process_index)
    from_s = np.maximum(graph.wait_from_s, ranks.min(graph.free_since)[ranks.ids])
    idle_s = non_overlapping_duration(ranks.ids, from_s, graph.until)
    op, from_s = graph.launch, graph.until - idle_s

    def before(instant_s: Floats) -> Floats:
        return np.nan_to_num(instant_s - from_s).clip(0, idle_s)

    # An op that follows another on a side stream is held up by that one until it is ready.
    first = graph.follows[op]
    on_first_s = before(graph.ready_s[op]) * (first != op)
    first_peers_s = np.minimum(before(graph.arrival_s[first]), on_first_s)
    own_peers_s = (before(graph.arrival_s[op]) - on_first_s).clip(0)

    def by_op(own_s: Floats, first_s: Floats) -> Floats:
        return Groups(op, len(graph)).sum(own_s) + Groups(first, len(graph)).sum(first_s)

    return WaitTimes(
        by_op(idle_s - on_first_s - own_peers_s, on_first_s - first_peers_s),
        by_op(own_peers_s, first_peers_s),
    )
