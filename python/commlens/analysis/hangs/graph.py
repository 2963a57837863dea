"""The wait-for graph. A rank waits in a pending op, which is blocked on other ranks.

With ops as nodes of their own, a collective of n ranks takes n edges, and not n squared.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.hangs.waits import Wait
from commlens.tables.process import ProcessState


@dataclass(eq=False)
class PendingOp:
    """A collective or a message, and where its members are."""

    row: Row  # of the first rank found waiting in it
    waiters: list[int] = field(default_factory=list)
    inside: dict[int, Row] = field(default_factory=dict)  # who has launched it, and not finished
    finished: list[int] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)
    hidden: list[int] = field(default_factory=list)
    blocked_on: list[int] = field(default_factory=list)
    # Of those, the ranks that wait in another op, but not on the thread that owes this one.
    on_other_thread: set[int] = field(default_factory=set)
    numbered: bool = True


Node = int | PendingOp


class Graph:
    def __init__(self, job: Job, waits: Mapping[int, Wait], dead: Iterable[int]) -> None:
        """The `dead` wait for nobody."""
        self._job, self._waits, self._dead = job, waits, set(dead)
        self._pending_ops: dict[tuple[int, int | None, int | None], PendingOp] = {}
        rows = [row for wait in waits.values() for row in (wait.row, *wait.older)]
        self._read_sequences(rows)

        self.pending_op_of = {
            rank: self._pending_op(wait.row)
            for rank, wait in waits.items()
            if rank not in self._dead
        }
        for rank, pending in self.pending_op_of.items():
            pending.waiters.append(rank)
        for pending in self.pending_ops:
            if not pending.blocked_on and not pending.finished and pending.numbered:
                pending.blocked_on = self._held_by_messages(pending) or pending.hidden
        for pending in self.pending_ops:
            if pending.row.any_source:
                # Any one sender would do, and those who wait themselves can't be it.
                free = [rank for rank in pending.blocked_on if rank not in self.pending_op_of]
                pending.blocked_on = free or pending.blocked_on
            for rank in pending.blocked_on:
                if self.pending_op_of.get(rank) is pending:
                    del self.pending_op_of[rank]
                    pending.waiters.remove(rank)
        self._tell_threads_apart()

    @property
    def pending_ops(self) -> list[PendingOp]:
        return list(dict.fromkeys(self.pending_op_of.values()))

    def after(self, node: Node) -> list[Node]:
        if isinstance(node, PendingOp):
            return [rank for rank in node.blocked_on if rank not in node.on_other_thread]
        return [self.pending_op_of[node]] if node in self.pending_op_of else []

    def before(self, node: Node) -> list[Node]:
        if isinstance(node, PendingOp):
            return list(node.waiters)
        return [each for each in self.blocks.get(node, ()) if node not in each.on_other_thread]

    @cached_property
    def blocks(self) -> dict[int, list[PendingOp]]:
        """By rank, the pending ops that wait for it."""
        pending_ops: dict[int, list[PendingOp]] = {}
        for pending in self.pending_ops:
            for rank in pending.blocked_on:
                pending_ops.setdefault(rank, []).append(pending)
        return pending_ops

    def held_up_by(self, nodes: Iterable[Node]) -> list[int]:
        """The ranks that wait for these, the nearest first."""
        seen = dict.fromkeys(nodes)
        starts = len(seen)
        queue = deque(seen)
        while queue:
            fresh = [node for node in self.before(queue.popleft()) if node not in seen]
            seen |= dict.fromkeys(fresh)
            queue += fresh
        return [node for node in list(seen)[starts:] if isinstance(node, int)]

    def deadlock_components(self) -> Iterator[list[Node]]:
        """The strongly connected components that have a cycle, by Kosaraju's method."""
        order: list[Node] = []
        seen: set[Node] = set()
        stack: list[tuple[Node, bool]] = [(rank, False) for rank in self.pending_op_of]
        while stack:
            node, leaving = stack.pop()
            if leaving:
                order.append(node)
            elif node not in seen:
                seen.add(node)
                stack += [(node, True), *((later, False) for later in self.after(node))]
        for first in reversed(order):
            if first in seen:
                seen.remove(first)
                component = [first]
                for node in component:
                    fresh = [earlier for earlier in self.before(node) if earlier in seen]
                    seen.difference_update(fresh)
                    component += fresh
                if len(component) > 1:
                    yield component

    def shortest_cycle(self, rank: int) -> list[int]:
        """Takes a rank of a component."""
        reached_from: dict[Node, Node] = {}
        queue: deque[Node] = deque([rank])
        while rank not in reached_from:
            node = queue.popleft()
            fresh = [later for later in self.after(node) if later not in reached_from]
            reached_from |= dict.fromkeys(fresh, node)
            queue += fresh
        path = [reached_from[rank]]
        while path[-1] != rank:
            path.append(reached_from[path[-1]])
        return [node for node in reversed(path) if isinstance(node, int)]

    def _tell_threads_apart(self) -> None:
        """A rank's part in an op is owed by the thread that ran its last one in that group.

        Failing that, it is owed by the thread that is called as the waiting rank's is.
        """
        job = self._job
        if job.tables.calls["thread"].n_unique() < 2:
            return
        last_threads = job.last_threads({each.row.sequence_key for each in self.pending_ops})
        for pending in self.pending_ops:
            for rank in pending.absent:
                if rank in self.pending_op_of:
                    owing = last_threads.get(
                        (pending.row.sequence_key, rank), pending.row.actor_thread
                    )
                    if owing != self._waits[rank].row.actor_thread:
                        pending.on_other_thread.add(rank)

    def _read_sequences(self, rows: list[Row]) -> None:
        job = self._job
        wanted = pl.DataFrame(
            [(row.sequence_key, row.seq) for row in rows],
            schema={"sequence_key": pl.Int64, "seq": pl.Int64},
            orient="row",
        ).unique()
        counts = job.counts.join(wanted, on="sequence_key", how="semi").select(
            "sequence_key", "rank", "count"
        )
        self._counts = {
            (sequence_key, rank): count or 0 for sequence_key, rank, count in counts.rows()
        }
        self._aligned = {sequence_key for sequence_key, _ in self._counts}
        same = job.events.join(wanted, on=["sequence_key", "seq"], how="semi", nulls_equal=True)
        # Nobody saw an untimed op end, except in a dump.
        launched = (pl.col("timing") == "launch") & pl.col("seq").is_not_null()
        same = same.filter((pl.col("status") != "ok") | (launched & pl.col("times_exact")))
        self._unfinished = {
            (row.sequence_key, row.seq, row.rank): row
            for row in job.rows(same.sort("index").reverse())
        }
        any_source = job.events.filter(
            pl.col("message"), pl.col("peer").is_null(), pl.col("status") == "pending"
        )
        self._listening = {(row.group_id, row.tag, row.rank) for row in job.rows(any_source)}

    def _pending_op(self, row: Row) -> PendingOp:
        alone = row.seq is None and (row.peer is None or row.refused)
        key = (row.sequence_key, row.seq, row.rank if alone else None)
        if key not in self._pending_ops:
            pending = self._pending_ops[key] = PendingOp(row, inside={row.rank: row})
            pending.numbered = row.sequence_key in self._aligned and not row.refused
            if pending.numbered:
                self._locate_members(pending)
                pending.blocked_on = self._blockers(pending)
        return self._pending_ops[key]

    def _locate_members(self, pending: PendingOp) -> None:
        job, row = self._job, pending.row
        others = job.members(row) if row.peer is None else [row.peer]
        for rank in others:
            if rank == row.rank:
                continue
            if theirs := self._unfinished.get((row.sequence_key, row.seq, rank)):
                pending.inside[rank] = theirs
            elif (
                row.seq is not None and self._counts.get((row.sequence_key, rank), 0) >= row.seq
            ) or (row.op == "send" and (row.group_id, row.tag, rank) in self._listening):
                pending.finished.append(rank)
            elif job.is_hidden(rank) and (rank in job.processes or rank in self._took_part):
                pending.hidden.append(rank)
            else:
                pending.absent.append(rank)

    def _blockers(self, pending: PendingOp) -> list[int]:
        job, rows = self._job, pending.inside.values()
        started = any(row.start_ns is not None for row in rows)
        failures = [(job.time_s(r.rank, r.end_ns), r.rank) for r in rows if r.error and r.end_ns]
        gave_up_s, quitter = min(failures, default=(None, 0))

        def blocks(row: Row) -> bool:
            wait = self._waits.get(row.rank)
            if row.rank in self._dead or job.state(row.rank) is ProcessState.STOPPED:
                return True
            if gave_up_s is not None:
                lateness_s = job.time_s(row.rank, row.launch_ns) - gave_up_s
                if lateness_s > job.slack_s(row.rank, quitter):
                    return True
            if row.device == "cpu" or row.start_ns is not None:
                return False
            # Its GPU has not come to the op.
            return started or (wait is not None and wait.row.number < row.number)

        blockers = pending.absent + [row.rank for row in rows if blocks(row)]
        cut_short = [row.rank for row in rows if not row.error and job.is_cut_short(row.rank)]
        return blockers or [rank for rank in pending.finished if rank in self._dead] or cut_short

    def _held_by_messages(self, pending: PendingOp) -> list[int]:
        """With everyone in the op, some may still be held up by an earlier message, unseen."""
        held = []
        for rank in list(pending.waiters):
            earlier = (self._pending_op(row) for row in self._waits[rank].older)
            if cause := next((each for each in earlier if set(each.blocked_on) - {rank}), None):
                held.append(rank)
                pending.waiters.remove(rank)
                cause.waiters.append(rank)
                self.pending_op_of[rank] = cause
        return held

    @cached_property
    def _took_part(self) -> set[int]:
        """The ranks that must have run an op, whether or not they have a record here."""
        job = self._job
        done = job.events.filter(pl.col("timing") != "launch", status="ok")
        done = done.filter(pl.col("together") | (pl.col("message") & ~pl.col("sends")))
        return {
            rank
            for row in job.rows(done.unique("sequence_key"))
            for rank in (job.members(row) if row.peer is None else [row.peer])
        }
