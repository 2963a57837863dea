"""Decides who is at fault in a cycle of waits."""

import polars as pl

from commlens.analysis.arrays import Integers
from commlens.analysis.hangs.alignment import breaks_routine, count_rounds, opens_round
from commlens.analysis.hangs.desyncs import Desync
from commlens.analysis.hangs.graph import Graph, Node, PendingOp
from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.hangs.mismatches import odd_ones
from commlens.analysis.hangs.waits import Actor

_MAX_HISTORIES = 64  # ranks whose earlier calls are read, each in a pass over all events


def blame_deadlock(job: Job, graph: Graph, component: list[Node]) -> list[int]:
    """Ranks that left their routine, or else the smallest side, or a message's two ends."""
    actors = {node for node in component if isinstance(node, Actor)}
    ranks = {actor.rank for actor in actors}
    pending_ops = [node for node in component if isinstance(node, PendingOp)]
    messages = [pending for pending in pending_ops if pending.row.is_message]
    if not messages:
        if changed := set(_changed_side(job, pending_ops)) & ranks:
            return sorted(changed)
        least = min(len(pending.waiters) for pending in pending_ops)
        sides = [pending.waiters for pending in pending_ops]
        smallest = {rank for side in sides if len(side) == least for rank in side}
        odd = smallest if len(sides) > 2 else set(odd_ones(sides))
        return sorted(odd & ranks or ranks)

    # A recv that came too early and a send that was left out make the same cycle. Counting heads
    # would blame the receiver for both.
    pairs = [
        (pending, peer)
        for pending in messages
        for peer in pending.blocked_on
        if peer in actors and not graph.op_of[peer].row.is_message
    ]
    if at_barrier := {peer.rank for _, peer in pairs if graph.op_of[peer].row.op == "barrier"}:
        return sorted(at_barrier)
    ends = {rank for pending, peer in pairs for rank in (*pending.waiters, peer.rank)} or ranks
    routine = all((pending.row.seq or 0) > 1 for pending in [op for op, _ in pairs] or messages)
    if routine and len(ends) <= _MAX_HISTORIES:
        rows = {wait.row.rank: wait.row for pending in pending_ops for wait in pending.waits}
        ends = {rank for rank in ends if breaks_routine(_calls_until(job, rows[rank]))} or ends
    return sorted(ends)


def _changed_side(job: Job, pending_ops: list[PendingOp]) -> list[int]:
    """Those that have left their routine. But most also reach a new call at the end of a loop."""
    sides = pending_ops[:_MAX_HISTORIES]
    changed, is_new = [], False
    for side in sides:
        if breaks_routine(calls := _calls_until(job, side.waits[-1].row)):
            changed += side.waiters
            is_new |= calls[-1] not in calls[:-1]
    everyone = [rank for side in sides for rank in side.waiters]
    return everyone if is_new and 2 * len(changed) > len(everyone) else changed


def find_desync_in_cycle(
    job: Job, ours: PendingOp, theirs: PendingOp, at_fault: list[int]
) -> Desync | None:
    """Ranks that leave a loop early or late can meet the others in another group."""
    if (
        ours.row.is_message
        or theirs.row.is_message
        or set(ours.waiters) != set(at_fault)
        or not job.tables.stacks
    ):
        return None
    sides = [
        [pending.inside[rank] for rank in pending.waiters if rank in pending.inside]
        for pending in (ours, theirs)
    ]
    if not all(sides):
        return None
    calls = [_calls_until(job, side[-1]) for side in sides]
    for short, long in ((0, 1), (1, 0)):
        history, following, looped = calls[short][:-1], calls[short][-1], calls[long][-1]
        now, usual, rounds = count_rounds(history, looped, following)
        if short == 1:
            is_desync = 1 < now == usual
        elif usual:
            is_desync = 0 < now < usual
        else:  # in its first round; rank 0 is likelier to have made a call of its own
            is_desync = now > 1 and not rounds and at_fault != [0] and opens_round(history, looped)
        if is_desync:
            return Desync("count", sides[short], sides[long], at_fault, (now, now + 1), usual)
    return None


def _calls_until(job: Job, row: Row) -> Integers:
    """In all groups. A backward pass counts once, however many of DDP's buckets it reduces."""
    names = ["call", "group_id", "peer", "purpose", "forward"]
    ops = job.history(row.rank, pl.col("number") <= row.number, names=names)
    ops = ops.with_columns(key=job.call_keys["key"].gather(ops["call"]))
    same_pass = pl.all_horizontal(pl.col("key", "forward") == pl.col("key", "forward").shift())
    ops = ops.filter(~(same_pass & (pl.col("purpose") == "ddp_bucket")).fill_null(False))
    calls = pl.struct("group_id", "peer", "key").hash().reinterpret(signed=True)
    return ops.select(calls).to_series().to_numpy()
