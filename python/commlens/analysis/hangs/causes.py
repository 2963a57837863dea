"""Follows the waits to their causes, and says which of those are findings."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from commlens.analysis.hangs.deadlocks import blame_deadlock, find_desync_in_cycle
from commlens.analysis.hangs.deaths import Order, find_own_deaths, order_of_deaths
from commlens.analysis.hangs.desyncs import Desync, find_desync
from commlens.analysis.hangs.findings import Link
from commlens.analysis.hangs.graph import Graph, Node, PendingOp
from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.hangs.mismatches import Mismatch
from commlens.analysis.hangs.order_mismatches import OrderMismatch
from commlens.analysis.hangs.waits import Wait
from commlens.tables.process import ProcessState

_MAX_SLIP_SEARCHES = 32


@dataclass
class Cause:
    kind: str
    ranks: list[int]
    nodes: list[Node]  # whoever waits for these is held up by it
    row: Row | None = None  # the op that it is about
    pending: PendingOp | None = None
    suspected: bool = False
    mismatch: Mismatch | None = None
    desync: Desync | None = None
    cycle: list[int] = field(default_factory=list)
    link: Link | None = None
    order: Order = Order.CLEAR  # of deaths
    between: list[str] = field(default_factory=list)  # the hosts of a fault in the network


class Causes:
    def __init__(
        self,
        job: Job,
        waits: Mapping[int, Wait],
        mismatches: list[Mismatch],
        reorderings: list[OrderMismatch],
    ) -> None:
        self._job, self._waits, self._mismatches = job, waits, mismatches
        self._crossings = reorderings
        self._searches = 0
        doomed = [
            row.rank
            for mismatch in mismatches
            if any(row.status != "ok" for row in mismatch.rows)
            for row in mismatch.rows
        ]
        self.dead = find_own_deaths(job, waits, doomed)
        self.graph = Graph(job, waits, self.dead)

    def find(self) -> list[Cause]:
        causes = self._of_mismatches()
        explained = {node for cause in causes for node in cause.nodes}
        # Past a desync, who is absent from an op of that group says nothing more.
        moot = {
            pending
            for cause in causes
            for pending in cause.nodes
            if isinstance(pending, PendingOp) and cause.row and pending.row.seq != cause.row.seq
        }
        blamed = {rank for cause in causes if cause.nodes for rank in cause.ranks}
        causes += self._of_deaths()
        causes += self._of_knots(explained)
        causes += self._of_absences(moot, blamed)
        causes += self._of_stalls(explained)
        causes += self._of_failures(causes)
        # In a group whose ops are paired wrongly, crossed ones are to be expected.
        astray = {cause.row.sequence_key for cause in causes if cause.mismatch and cause.row}
        causes += [
            _of_crossing(each)
            for each in self._crossings
            if each.sides[0][0].sequence_key not in astray
        ]
        return _merged(causes)

    def _is_long(self, nodes: list[Node]) -> bool:
        return any(self._waits[rank].long for rank in self.graph.held_up_by(nodes))

    def _is_open(self, ranks: list[int], waiters: list[int]) -> bool:
        """Whether it may still pass by itself."""
        over = any(self._job.has_ended(rank) for rank in (*ranks, *waiters))
        return not over and not any(self._waits[rank].failed for rank in waiters)

    def _of_mismatches(self) -> list[Cause]:
        """After a desync, or once threads have crossed, a group's later ops say nothing more."""
        crossed = {
            each.sides[0][0].sequence_key: each
            for each in self._crossings
            if each.field == "thread"
        }
        causes, astray = [], set()
        for mismatch in self._mismatches:
            row = mismatch.rows[0]
            if row.sequence_key in astray:
                continue
            nodes = self._pending_from(row, later_too=mismatch.shifts)
            cause = Cause(
                "mismatch",
                mismatch.at_fault,
                nodes,
                row,
                suspected=mismatch.suspected,
                mismatch=mismatch,
            )
            if (reordering := crossed.get(row.sequence_key)) and (
                reordering.sides[0][0].seq or 0
            ) <= (row.seq or 0):
                cause = dataclasses.replace(_of_crossing(reordering), suspected=False)
            elif not row.is_message and mismatch.field != "splits" and len(mismatch.sides) > 1:
                ours, *_, theirs = mismatch.sides.values()
                ranks = [each.rank for each in ours]
                cause = self._of_desync(ranks, theirs, mismatch.field, []) or cause
            if cause.mismatch is not mismatch:
                cause.nodes = self._pending_from(row, later_too=True)
                astray.add(row.sequence_key)
            causes.append(cause)
        return causes

    def _pending_from(self, row: Row, *, later_too: bool) -> list[Node]:
        return [
            pending
            for pending in self.graph.pending_ops
            if pending.row.sequence_key == row.sequence_key
            and pending.row.seq is not None
            and (pending.row.seq == row.seq or (later_too and pending.row.seq > (row.seq or 0)))
        ]

    def _of_desync(
        self, ours: list[int], theirs: list[Row], symptom: str | None, nodes: list[Node]
    ) -> Cause | None:
        self._searches += 1
        if self._searches > _MAX_SLIP_SEARCHES or theirs[0].is_message:
            return None
        desync = find_desync(self._job, ours, theirs, symptom)
        return _cause_of(desync, nodes) if desync else None

    def _of_deaths(self) -> Iterator[Cause]:
        job = self._job
        alike = defaultdict(list)
        for rank in sorted(self.dead):
            alike[job.state(rank), job.processes[rank].exit_code].append(rank)
        for (life, _), ranks in alike.items():
            pending_ops = [each for rank in ranks for each in self.graph.blocks.get(rank, ())]
            pending = self._longest(pending_ops)
            row = pending.row if pending else job.last_rows.get(ranks[0])
            cause = Cause("dead", ranks, list(ranks), row, pending)
            if life is ProcessState.KILLED:
                cause.order = order_of_deaths(job, ranks)
                cause.suspected = cause.order is not Order.CLEAR
            if all(job.processes[rank].is_silent for rank in ranks):
                # Its file system may have stalled, unless another rank has lost it too.
                waiters = (self._waits[rank] for each in pending_ops for rank in each.waiters)
                cause.suspected = not any(each.failed for each in waiters)
            yield cause

    def _of_knots(self, explained: set[Node]) -> Iterator[Cause]:
        graph = self.graph
        for component in graph.deadlock_components():
            ranks = [node for node in component if isinstance(node, int)]
            if explained.intersection(component) or not any(
                self._waits[rank].long for rank in ranks
            ):
                continue
            at_fault = blame_deadlock(self._job, graph, self._waits, component)
            cycle = graph.shortest_cycle(at_fault[0])
            desyncs = (
                self._of_desync(pending.absent, list(pending.inside.values()), None, component)
                for rank in cycle
                for pending in graph.blocks[rank]
                if rank in pending.absent and pending in component
            )
            # A pool's other threads may yet run the ops that these ones wait for.
            waits = [self._waits[rank] for rank in cycle]
            guessed = any(each.guessed or self._job.is_in_background(each.row) for each in waits)
            ours, theirs = (graph.pending_op_of[rank] for rank in (cycle[0], cycle[-1]))
            if not (cause := next(filter(None, desyncs), None)):
                desync = find_desync_in_cycle(self._job, ours, theirs, at_fault)
                cause = _cause_of(desync, component) if desync else None
            yield cause or Cause(
                "deadlock",
                at_fault,
                component,
                self._waits[at_fault[0]].row,
                suspected=guessed and self._is_open(ranks, ranks),
                cycle=cycle,
            )

    def _of_absences(self, moot: set[PendingOp], blamed: set[int]) -> Iterator[Cause]:
        job, graph = self._job, self.graph
        alike = defaultdict(list)
        for rank, pending_ops in sorted(graph.blocks.items()):
            pending_ops = [pending for pending in pending_ops if pending not in moot]
            if self._is_held(rank):
                pending_ops = [each for each in pending_ops if rank in each.on_other_thread]
            if rank in self.dead or rank in blamed or not pending_ops:
                continue
            if self._kept_them_waiting(rank, pending_ops):
                pending = self._longest(pending_ops) or pending_ops[0]
                late = rank in pending.inside and pending.inside[rank].device == "cpu"
                stalled = rank in pending.inside and (
                    job.state(rank) is ProcessState.STOPPED or not late
                )
                alike[pending, job.state(rank), stalled, rank in pending.hidden].append(rank)
        for (pending, _, stalled, hidden), ranks in alike.items():
            others = list(pending.inside.values())
            lacks_it = ranks[0] in pending.absent and ranks[0] in job.processes
            if lacks_it and (slipped := self._of_desync(ranks, others, None, [])):
                assert slipped.desync is not None
                short = {row.rank for row in slipped.desync.short}
                slipped.nodes += sorted(short)
                yield slipped
                ranks = sorted(set(ranks) - short)
            if ranks:
                unknown = hidden or job.state(ranks[0]) in (
                    ProcessState.NO_RECORD,
                    ProcessState.SAVED,
                )
                suspected = unknown or self._is_open(ranks, pending.waiters)
                kind = "stalled" if stalled else "missing"
                nodes: list[Node] = [*ranks]
                if pending.on_other_thread.intersection(ranks):
                    # What waits for their waiting thread is held up by something else.
                    nodes = [pending]
                yield Cause(kind, ranks, nodes, pending.row, pending, suspected)

    def _is_held(self, rank: int) -> bool:
        """A rank in an op that is about to end is merely busy."""
        pending = self.graph.pending_op_of.get(rank)
        wait = self._waits.get(rank)
        return bool(pending and wait and (pending.blocked_on or wait.long or wait.failed))

    def _kept_them_waiting(self, rank: int, pending_ops: list[PendingOp]) -> bool:
        job = self._job
        waiters = [waiter for pending in pending_ops for waiter in pending.waiters]
        if self._may_have_died(rank) and any(self._waits[each].failed for each in waiters):
            return True
        if not job.has_ended(rank):
            return self._is_long(list(pending_ops))
        end_s = job.end_s(rank)
        if not job.has_crashed(rank) and not any(
            job.end_s(other) < end_s - job.slack_s(rank, other) for other in self._first_crash
        ):
            return True
        for waiter in waiters:
            wait = self._waits[waiter]
            waited_s = end_s - job.time_s(waiter, wait.since_ns) + job.slack_s(rank, waiter)
            if wait.long and waited_s >= min(wait.patience_s, wait.age_s or 0):
                return True
        return False

    def _may_have_died(self, rank: int) -> bool:
        """Nothing here would show it: there is no record, or only a copy from before."""
        job = self._job
        return job.state(rank) is ProcessState.NO_RECORD or job.processes[rank].is_live_copy

    @cached_property
    def _first_crash(self) -> list[int]:
        return sorted(self.dead, key=self._job.end_s)[:1]

    def _of_stalls(self, explained: set[Node]) -> Iterator[Cause]:
        for pending in self.graph.pending_ops:
            waits = [self._waits[rank] for rank in pending.waiters]
            if pending.blocked_on or pending in explained or not pending.numbered:
                continue
            if not any(wait.long and (wait.row.timed_out or not wait.failed) for wait in waits):
                continue
            ranks = sorted(pending.waiters)
            link = self._stopped_link(pending)
            if link and link.direction and not pending.finished:
                both = link.peer is not None and link.waiting_for != "gpu"
                ranks = sorted({link.rank, link.peer or 0} if both else {link.rank})
            row = pending.inside.get(ranks[0], pending.row)
            suspected = self._is_open(ranks, pending.waiters)
            yield Cause("stalled", ranks, [pending], row, pending, suspected, link=link)

    def _stopped_link(self, pending: PendingOp) -> Link | None:
        """The one that got least far: in a ring, the others only starve behind it."""
        progress = self._job.tables.progress
        if progress.is_empty():
            return None
        events = [(row.rank, row.number) for row in pending.inside.values()]
        inside = pl.DataFrame(events, ["rank", "number"], orient="row")
        links = progress.filter(pl.col("status") != "ok").join(inside, on=["rank", "number"])
        starved = pl.col("waiting_for").eq_missing("peer")
        links = links.sort("steps_done", starved, "rank", "channel", nulls_last=True)
        names = list(Link.__dataclass_fields__)
        return Link(*links.select(names).row(0)) if len(links) else None

    def _of_failures(self, causes: list[Cause]) -> Iterator[Cause]:
        """Any error but a refusal is taken for an effect, if there is a cause that it can be of."""
        job, graph = self._job, self.graph
        failed = [rank for rank, wait in self._waits.items() if wait.failed]
        refused = [
            rank
            for rank in failed
            if self._waits[rank].row.refused and (job.has_crashed(rank) or self._is_long([rank]))
        ]
        by_error = defaultdict(list)
        for rank in sorted(refused):
            row = self._waits[rank].row
            by_error[row.op, row.site].append(rank)
        for ranks in by_error.values():
            yield Cause("failed", ranks, list(ranks), self._waits[ranks[0]].row)
        broken = [rank for rank in failed if not self._waits[rank].row.refused]
        if refused or not broken or any(not cause.suspected for cause in causes):
            return
        if any(c.kind == "dead" or self._may_have_died(c.ranks[0]) for c in causes if c.pending):
            return

        def failure_s(rank: int) -> float:
            row = self._waits[rank].row
            return job.time_s(rank, row.end_ns or row.launch_ns)

        first = min(broken, key=failure_s)
        pending = graph.pending_op_of.get(first)
        # A rank that raised closes its connections, and may be killed before it has exited.
        if pending and (gone := [rank for rank in pending.blocked_on if job.has_crashed(rank)]):
            yield Cause("dead", gone, list(gone), pending.row, pending, suspected=len(gone) > 1)
            return
        ranks = sorted(
            r for r in broken if failure_s(r) - failure_s(first) <= job.slack_s(r, first)
        )
        nodes: list[Node] = [*ranks, *([pending] if pending else [])]
        yield Cause("failed", ranks, nodes, self._waits[first].row, pending)

    def _longest(self, pending_ops: list[PendingOp]) -> PendingOp | None:
        def age_s(pending: PendingOp) -> float:
            return self._waits[pending.waiters[0]].age_s or 0

        return max(dict.fromkeys(pending_ops), key=age_s, default=None)


def _cause_of(desync: Desync, nodes: list[Node]) -> Cause:
    sides = sorted(
        [desync.short, desync.long], key=lambda side: side[0].rank not in desync.at_fault
    )
    values = [_value(desync.field, side[0]) for side in sides]
    if desync.field == "count":
        values = [str(desync.counts[side is desync.long]) for side in sides]
    mismatch = Mismatch(desync.field, _labelled(values, sides), desync.at_fault)
    return Cause("mismatch", desync.at_fault, nodes, sides[0][0], mismatch=mismatch, desync=desync)


def _of_crossing(reordering: OrderMismatch) -> Cause:
    """Its ops ended well, and the ranks may have meant them to pair so."""
    field, sides, ranks = reordering
    mismatch = Mismatch(field, _labelled([_value(field, side[0]) for side in sides], sides), ranks)
    return Cause("mismatch", ranks, [], sides[0][0], suspected=True, mismatch=mismatch)


def _labelled(values: list[str], sides: list[list[Row]]) -> dict[str, list[Row]]:
    if len(set(values)) < len(values):
        values = [f"{value} ({number})" for number, value in enumerate(values, 1)]
    return dict(zip(values, sides, strict=True))


def _value(field: str, row: Row) -> str:
    return {"op": row.op, "thread": row.thread}.get(field) or row.site or "?"


def _merged(causes: list[Cause]) -> list[Cause]:
    """One fault can show in many places: the same line, say, on one rank of each group."""
    merged: dict[object, Cause] = {}
    for cause in causes:
        key: object = id(cause)
        if cause.kind == "stalled" and cause.row and cause.pending and not cause.link:
            row = cause.row
            key = (row.op, row.group, row.seq, row.site, bool(cause.pending.finished))
            key = (key, cause.suspected, bool(cause.pending.blocked_on))
        if cause.mismatch and cause.suspected and cause.row and cause.row.is_message:
            key = frozenset(rows[0].where for rows in cause.mismatch.sides.values())
        if (kept := merged.setdefault(key, cause)) is not cause:
            kept.ranks = sorted({*kept.ranks, *cause.ranks})
            kept.nodes += cause.nodes
    return list(merged.values())
