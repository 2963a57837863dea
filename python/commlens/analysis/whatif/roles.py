"""Says which ranks do like work: those that run the same ops, at the same depth of a pipeline."""

import numpy as np

from commlens.analysis.arrays import Groups, Integers
from commlens.analysis.ops.calls import RunArrays
from commlens.analysis.whatif.graph import Graph
from commlens.analysis.whatif.step_stats import WorkTable


class Roles:
    """The arrays are by the table's columns."""

    def __init__(self, table: WorkTable, graph: Graph, arrays: RunArrays) -> None:
        self.signature = _most_common(table.signature)
        self.stage = _stages(graph, arrays, arrays.ranks[table.process_indices], self.signature)
        groups = Groups.of(self.stage, self.signature)
        self.role = groups.ids
        order = np.argsort(groups.ids, kind="stable")
        self.members = np.split(order, np.cumsum(groups.sizes)[:-1])


def _most_common(signatures: Integers) -> Integers:
    """In each column."""
    ordered, place = np.sort(signatures, axis=0), np.arange(len(signatures))[:, None]
    opens = np.diff(ordered, axis=0, prepend=-1) != 0
    repeats = place - np.maximum.accumulate(place * opens, axis=0)
    return np.asarray(np.take_along_axis(ordered, repeats.argmax(axis=0)[None], axis=0)[0])


def _stages(graph: Graph, arrays: RunArrays, ranks: Integers, signature: Integers) -> Integers:
    """A rank is one stage beyond the lower ranks that it has messages with in most steps."""
    call, peer, process_index, step, launches = (
        graph[name].to_numpy() for name in ("call", "peer", "process_index", "step", "launches")
    )
    rows = np.flatnonzero(launches & arrays.calls.is_message[call] & (peer >= 0))
    rank, peer = arrays.ranks[process_index[rows]], peer[rows]
    pairs = Groups.of(np.minimum(rank, peer), np.maximum(rank, peer))
    steps = np.bincount(pairs.ids[Groups.of(pairs.ids, step[rows]).firsts], minlength=pairs.count)
    usual = pairs.firsts[(2 * steps > Groups.of(step).count) & (rank != peer)[pairs.firsts]]
    if not len(usual):
        return np.zeros(len(ranks), np.int64)
    ends = np.sort([rank[usual], peer[usual]], axis=0)
    nodes = Groups.of(np.concatenate([*ends, ranks]))
    lower, higher, own = np.split(nodes.ids, [len(usual), 2 * len(usual)])
    peers = np.bincount(np.append(lower, higher), minlength=nodes.count)[own]
    if peers.min() > 1 and np.ptp(peers) == 0 and np.ptp(signature) == 0:
        return np.zeros(len(ranks), np.int64)  # a ring, which has no first or last

    depth = np.zeros(nodes.count, np.int64)
    while (depth[higher] <= depth[lower]).any():
        np.maximum.at(depth, higher, depth[lower] + 1)
    lowest = rows[rank == rank.min()][0]
    is_reversed = depth[own[ranks == rank.min()]] == 0 and arrays.calls.receives[call[lowest]]
    return np.asarray(depth.max() - depth[own] if is_reversed else depth[own])
