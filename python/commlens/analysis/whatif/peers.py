"""Says which ranks are peers: those that run the same ops, at the same stage of a pipeline."""

from collections import Counter

import numpy as np

from commlens.analysis.arrays import Groups, Integers
from commlens.analysis.ops.calls import RunArrays
from commlens.analysis.whatif.graph import StepGraph
from commlens.analysis.whatif.work_table import WorkTable


class Peers:
    """Ranks of one `role` should have the same work. The arrays are by the work table's ranks."""

    def __init__(self, table: WorkTable, graph: StepGraph, arrays: RunArrays) -> None:
        self.signature = _most_common(table.signature)
        self.stage = _stages(graph, arrays, arrays.ranks[table.process_indices], self.signature)
        groups = Groups.of(self.stage, self.signature)
        self.role = groups.ids
        order = np.argsort(groups.ids, kind="stable")
        self.members = np.split(order, np.cumsum(groups.sizes)[:-1])


def _most_common(signatures: Integers) -> Integers:
    """The most common value of each column."""
    ordered, place = np.sort(signatures, axis=0), np.arange(len(signatures))[:, None]
    opens = np.diff(ordered, axis=0, prepend=-1) != 0
    repeats = place - np.maximum.accumulate(place * opens, axis=0)
    return np.asarray(np.take_along_axis(ordered, repeats.argmax(axis=0)[None], axis=0)[0])


def _stages(graph: StepGraph, arrays: RunArrays, ranks: Integers, signature: Integers) -> Integers:
    """A rank is one stage beyond the lower ranks that it has messages with in most steps."""
    rows = np.flatnonzero(graph.launches & arrays.calls.is_message[graph.call] & (graph.peer >= 0))
    rank, peer = arrays.ranks[graph.process_index[rows]], graph.peer[rows]
    pairs = Groups.of(np.minimum(rank, peer), np.maximum(rank, peer))
    in_step = Groups.of(pairs.ids, graph.step[rows]).firsts
    steps = np.bincount(pairs.ids[in_step], minlength=pairs.count)
    usual = pairs.firsts[(2 * steps > Groups.of(graph.step).count) & (rank != peer)[pairs.firsts]]
    if not len(usual):
        return np.zeros(len(ranks), np.int64)
    links = sorted(np.sort([rank[usual], peer[usual]], axis=0).T.tolist())
    linked = Counter(each for link in links for each in link)
    degrees = {linked[each] for each in ranks.tolist()}
    if len(degrees) == 1 and min(degrees) > 1 and np.ptp(signature) == 0:
        return np.zeros(len(ranks), np.int64)  # a ring, which has no first or last
    stage_of: Counter[int] = Counter()
    for lower, higher in links:
        stage_of[higher] = max(stage_of[higher], stage_of[lower] + 1)
    stages, lowest = np.array([stage_of[each] for each in ranks.tolist()]), rank.argmin()
    if stage_of[rank[lowest]] == 0 and arrays.calls.receives[graph.call[rows[lowest]]]:
        stages = max(stage_of.values()) - stages  # the activations flow towards the lowest rank
    return stages
