"""Decides who is at fault in a cycle of waits."""

from collections.abc import Mapping

import polars as pl

from commlens.analysis.diagnosis.graph import Graph, Node, PendingOp
from commlens.analysis.diagnosis.job import Job, Row
from commlens.analysis.diagnosis.mismatches import odd_ones
from commlens.analysis.diagnosis.waits import Wait

_MAX_HISTORIES = 64


def blame_knot(job: Job, graph: Graph, waits: Mapping[int, Wait], knot: list[Node]) -> list[int]:
    ranks = {node for node in knot if isinstance(node, int)}
    pending_ops = [node for node in knot if isinstance(node, PendingOp)]
    messages = [pending for pending in pending_ops if pending.row.is_message]
    if not messages:
        least = min(len(pending.waiters) for pending in pending_ops)
        sides = [pending.waiters for pending in pending_ops]
        smallest = {rank for side in sides if len(side) == least for rank in side}
        return sorted(smallest & ranks if len(sides) > 2 else set(odd_ones(sides)) & ranks)

    # A recv that came too early and a send that was left out make the same cycle. Counting heads
    # would blame the receiver for both.
    pairs = [
        (pending, peer)
        for pending in messages
        for peer in pending.blocked_on
        if peer in ranks and not graph.pending_op_of[peer].row.is_message
    ]
    if at_barrier := {peer for _, peer in pairs if graph.pending_op_of[peer].row.op == "barrier"}:
        return sorted(at_barrier)
    ends = {rank for pending, peer in pairs for rank in (*pending.waiters, peer)} or ranks
    routine = all((pending.row.seq or 0) > 1 for pending, _ in pairs or [(m, 0) for m in messages])
    if routine and len(ends) <= _MAX_HISTORIES:
        ends = {rank for rank in ends if _leaves_routine(job, waits[rank].row)} or ends
    return sorted(ends)


def _leaves_routine(job: Job, row: Row) -> bool:
    """Whether the op before this one has always been followed by something else."""
    names = ["op", "group_id", "peer", "site"]
    ops = job.history(row.rank, pl.col("number") <= row.number, names=names)
    tokens = ops.select(pl.struct(names).hash()).to_series()
    if len(tokens) < 3:
        return False
    followers = tokens[1:-1].filter(tokens[:-2] == tokens[-2:-1])
    return not followers.is_empty() and not (followers == tokens[-1:]).any()
