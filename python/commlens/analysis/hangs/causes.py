"""Follows the waits to their causes, and says which of those are findings."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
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
from commlens.analysis.hangs.purposes import find_module_mismatches
from commlens.analysis.hangs.stacks import is_synchronizing
from commlens.analysis.hangs.waits import LEAST_LONG_S, Actor, Wait
from commlens.analysis.timeline.open_waits import STREAM
from commlens.tables.process import ProcessState

_MAX_DESYNC_SEARCHES = 32  # each aligns two ranks' histories, and only the first few are shown


@dataclass
class Cause:
    """A finding in the making: what is wrong, and the part of the graph that it explains."""

    kind: str
    ranks: list[int]
    nodes: list[Node]  # whoever waits for these is held up by it
    row: Row | None = None  # the op that it is about
    pending: PendingOp | None = None
    suspected: bool = False
    mismatch: Mismatch | None = None
    desync: Desync | None = None
    cycle: list[Actor] = field(default_factory=list)
    cycle_sides: list[list[Row]] = field(default_factory=list)  # the ranks in each of its ops
    link: Link | None = None
    order: Order = Order.CLEAR  # of deaths
    between: list[str] = field(default_factory=list)  # the hosts of a fault in the network
    gpu_is_behind: bool = False  # the ranks' streams are stuck in work that comes before the op
    may_wait_unseen: list[int] = field(default_factory=list)  # in place of being in `ranks`

    @property
    def is_tie(self) -> bool:
        """Whether ranks disagree on a collective, and nothing says which side is wrong."""
        sides = list(self.mismatch.sides.values()) if self.mismatch else self.cycle_sides
        ranks, rows = set(self.ranks), [row for side in sides for row in side]
        return len(sides) > 1 and all(row.rank in ranks and not row.is_message for row in rows)

    @property
    def blamed(self) -> list[int]:
        """Nobody in a tie, unless each side has a fault of its own."""
        is_own = self.mismatch is not None and self.mismatch.field in ("thread", "splits")
        return [] if self.is_tie and not is_own else self.ranks


class Causes:
    """Finds the ends and the cycles of the wait-for graph, and sets them beside the mismatches."""

    def __init__(
        self,
        job: Job,
        waits: Mapping[Actor, Wait],
        mismatches: list[Mismatch],
        reorderings: list[OrderMismatch],
    ) -> None:
        self._job, self.waits, self._mismatches = job, waits, mismatches
        self._reorderings = reorderings
        self._searches = 0
        self.rank_waits = {actor.rank: waits[actor] for actor in reversed(list(waits))}
        doomed = [
            row.rank
            for mismatch in mismatches
            if any(row.status != "ok" for row in mismatch.rows)
            for row in mismatch.rows
        ]
        self.dead = find_own_deaths(job, self.rank_waits, doomed)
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
        causes += self._of_deadlocks(explained)
        causes += self._of_absences(moot, blamed)
        causes += self._of_stalls(explained)
        causes += self._of_failures(causes)
        # In a group whose ops are paired wrongly, crossed ones are to be expected.
        astray = {cause.row.sequence_key for cause in causes if cause.mismatch and cause.row}
        causes += [
            Cause("mismatch", each.at_fault, [], each.rows[0], mismatch=each)
            for each in find_module_mismatches(self._job, astray)
        ]
        causes += [
            _of_reordering(each)
            for each in self._reorderings
            if each.sides[0][0].sequence_key not in astray
        ]
        return _merged(causes)

    def of_stuck_gpus(self) -> list[Cause]:
        """Streams that have long been short of their next op, though no other rank waits in it."""
        stuck = [
            wait
            for wait in self.waits.values()
            if not wait.is_reached and wait.long and wait.actor.rank not in self.dead
        ]
        if not stuck:
            return []
        ranks = sorted(wait.actor.rank for wait in stuck)
        row = min(
            (wait.row for wait in stuck), key=lambda row: self._job.time_s(row.rank, row.launch_ns)
        )
        nodes: list[Node] = [wait.actor for wait in stuck]
        is_open = self._is_open(ranks, stuck)
        return [Cause("stalled", ranks, nodes, row, suspected=is_open, gpu_is_behind=True)]

    @cached_property
    def _has_long_wait(self) -> bool:
        return any(wait.long for wait in self.waits.values())

    def _is_long(self, nodes: Iterable[Node]) -> bool:
        return self._has_long_wait and any(wait.long for wait in self.graph.held_up_by(nodes))

    def _is_open(self, ranks: list[int], waits: list[Wait]) -> bool:
        """Whether it may still pass by itself."""
        involved = [*ranks, *(wait.actor.rank for wait in waits)]
        return not any(map(self._job.has_ended, involved)) and not any(w.failed for w in waits)

    def _of_mismatches(self) -> list[Cause]:
        """After a desync, or once threads have crossed, a group's later ops say nothing more."""
        crossed = {
            each.sides[0][0].sequence_key: each
            for each in self._reorderings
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
                cause = dataclasses.replace(_of_reordering(reordering), suspected=False)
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
        if self._searches > _MAX_DESYNC_SEARCHES or theirs[0].is_message:
            return None
        desync = find_desync(self._job, ours, theirs, symptom)
        return _cause_of(desync, nodes) if desync else None

    def _of_deaths(self) -> Iterator[Cause]:
        job = self._job
        alike = defaultdict(list)
        for rank in sorted(self.dead):
            alike[job.state(rank), job.processes[rank].exit_code].append(rank)
        for (state, _), ranks in alike.items():
            actors = self.graph.actors_of(ranks)
            pending_ops = [each for actor in actors for each in self.graph.blocks[actor]]
            pending = self._first(pending_ops) if pending_ops else None
            row = pending.row if pending else job.last_rows.get(ranks[0])
            cause = Cause("dead", ranks, list(actors), row, pending)
            if state is ProcessState.KILLED:
                cause.order = order_of_deaths(job, ranks)
                cause.suspected = cause.order is not Order.CLEAR
            if all(job.processes[rank].is_silent for rank in ranks):
                # Its file system may have stalled, unless another rank has lost it too.
                cause.suspected = not any(w.failed for each in pending_ops for w in each.waits)
            yield cause

    def _of_deadlocks(self, explained: set[Node]) -> Iterator[Cause]:
        graph = self.graph
        for component in graph.deadlock_components() if self._has_long_wait else ():
            waits = [self.waits[node] for node in component if isinstance(node, Actor)]
            if explained.intersection(component) or not any(wait.long for wait in waits):
                continue
            at_fault = blame_deadlock(self._job, graph, component)
            first = min(waits, key=lambda wait: (wait.actor.rank not in at_fault, wait.actor))
            cycle = graph.shortest_cycle(first.actor)
            desyncs = (
                self._of_desync(pending.absent, list(pending.inside.values()), None, component)
                for actor in cycle
                for pending in graph.blocks[actor]
                if actor.rank in pending.absent and pending in component
            )
            if not (cause := next(filter(None, desyncs), None)):
                ours, theirs = graph.op_of[cycle[0]], graph.op_of[cycle[-1]]
                desync = find_desync_in_cycle(self._job, ours, theirs, at_fault)
                cause = _cause_of(desync, component) if desync else None
            is_sure = graph.was_seen(cycle) or any(wait.failed for wait in waits)
            sides = [[wait.row for wait in graph.op_of[actor].waits] for actor in cycle]
            yield cause or Cause(
                "deadlock",
                at_fault,
                component,
                first.row,
                suspected=not is_sure,
                cycle=cycle,
                cycle_sides=sides,
            )

    def _of_absences(self, moot: set[PendingOp], blamed: set[int]) -> Iterator[Cause]:
        """The actors that others wait for, and that wait for nobody."""
        job, graph = self._job, self.graph
        awaited: dict[int, list[Actor]] = defaultdict(list)
        for actor in sorted(graph.blocks):
            if (
                actor.rank not in self.dead
                and actor.rank not in blamed
                and not self._is_held(actor)
            ):
                awaited[actor.rank].append(actor)
        alike: dict[tuple[PendingOp, ProcessState, bool, bool], list[int]] = defaultdict(list)
        for rank, actors in awaited.items():
            ops = [each for actor in actors for each in graph.blocks[actor] if each not in moot]
            if ops and self._kept_them_waiting(rank, ops):
                pending = self._first(ops, rank)
                stalled = self._is_stalled(rank, pending)
                alike[pending, job.state(rank), stalled, rank in pending.hidden].append(rank)
        for (pending, state, stalled, hidden), found in alike.items():
            ranks, others = found, list(pending.inside.values())
            lacks_it = not stalled and ranks[0] in pending.absent and ranks[0] in job.processes
            if lacks_it and (cause := self._of_desync(ranks, others, None, [])):
                assert cause.desync is not None
                short = {row.rank for row in cause.desync.short}
                cause.nodes += graph.actors_of(short)
                yield cause
                ranks = sorted(set(ranks) - short)
            if ranks:
                unknown = hidden or state in (ProcessState.NO_RECORD, ProcessState.SAVED)
                behind = stalled and self._stuck_stream(ranks[0])
                yield Cause(
                    "stalled" if stalled else "missing",
                    ranks,
                    [actor for rank in ranks for actor in awaited[rank]],
                    behind.row if behind else pending.row,
                    pending,
                    suspected=unknown or self._is_open(ranks, pending.waits),
                    gpu_is_behind=stalled and (bool(behind) or pending.row.device != "cpu"),
                )

    def _stuck_stream(self, rank: int) -> Wait | None:
        wait = self.waits.get(Actor(rank, STREAM))
        return wait if wait and not wait.is_reached else None

    def _is_stalled(self, rank: int, pending: PendingOp) -> bool:
        """Whether the rank is stopped in the op, or its GPU is what keeps it from the op."""
        if rank not in pending.inside:
            stream = self._stuck_stream(rank)
            if stream and stream.actor in pending.blocked_on:
                return (stream.age_s or 0) >= LEAST_LONG_S
            return pending.row.device != "cpu" and is_synchronizing(self._job, rank)
        is_stopped = self._job.state(rank) is ProcessState.STOPPED
        return is_stopped or Actor(rank, STREAM) in pending.blocked_on

    def _is_held(self, actor: Actor) -> bool:
        """An actor in an op that is about to end is merely busy."""
        if not (pending := self.graph.op_of.get(actor)):
            return False
        return bool(pending.blocked_on) or self.waits[actor].long or self.waits[actor].failed

    def _kept_them_waiting(self, rank: int, pending_ops: list[PendingOp]) -> bool:
        job = self._job

        def waits() -> Iterator[Wait]:
            return (wait for pending in pending_ops for wait in pending.waits)

        if self._may_have_died(rank) and any(wait.failed for wait in waits()):
            return True
        if not job.has_ended(rank):
            return any(wait.long for wait in waits()) or self._is_long(pending_ops)
        end_s = job.end_s(rank)
        if not job.has_crashed(rank) and not any(
            job.end_s(other) < end_s - job.slack_s(rank, other) for other in self._first_crash
        ):
            return True
        for wait in waits():
            waiter = wait.actor.rank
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
            waits = pending.waits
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
            suspected = self._is_open(ranks, waits)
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
        failed = [wait for _, wait in sorted(self.rank_waits.items()) if wait.failed]
        refused = defaultdict(list)
        for wait in failed:
            row = wait.row
            if row.refused and (job.has_crashed(row.rank) or self._is_long([wait.actor])):
                refused[row.op, row.site].append(row)
        for rows in refused.values():
            ranks = [row.rank for row in rows]
            yield Cause("failed", ranks, [*graph.actors_of(ranks)], rows[0])
        broken = [wait for wait in failed if not wait.row.refused]
        if refused or not broken or any(not cause.suspected for cause in causes):
            return
        timed_out = all(wait.row.timed_out for wait in broken)
        awaited = (cause for cause in causes if cause.pending)
        if any(timed_out or c.kind == "dead" or self._may_have_died(c.ranks[0]) for c in awaited):
            return

        def failure_s(wait: Wait) -> float:
            return job.time_s(wait.row.rank, wait.row.end_ns or wait.row.launch_ns)

        first = min(broken, key=failure_s)
        pending = graph.op_of.get(first.actor)
        # A rank that raised closes its connections, and may be killed before it has exited.
        if pending and (gone := [a.rank for a in pending.blocked_on if job.has_crashed(a.rank)]):
            nodes: list[Node] = [*graph.actors_of(gone)]
            yield Cause("dead", gone, nodes, pending.row, pending, suspected=len(gone) > 1)
            return
        ranks = [
            wait.row.rank
            for wait in broken
            if failure_s(wait) - failure_s(first) <= job.slack_s(wait.row.rank, first.row.rank)
        ]
        nodes = [*graph.actors_of(ranks), *([pending] if pending else [])]
        yield Cause("failed", ranks, nodes, first.row, pending)

    def _first(self, pending_ops: list[PendingOp], rank: int | None = None) -> PendingOp:
        """The op that went wrong first: in this rank's own order, or else by its step and age.

        A host can run ahead and block in a later op before its GPU blocks, so that counts last.
        """

        def place(pending: PendingOp) -> tuple[float, ...]:
            own, wait = None if rank is None else pending.inside.get(rank), pending.waits[0]
            ran_ahead = not wait.actor.is_stream and Actor(wait.actor.rank, STREAM) in self.waits
            step = self._job.step_of(pending.row) or 0
            return own.number if own else math.inf, step, ran_ahead, -(wait.age_s or 0)

        first, *others = dict.fromkeys(pending_ops)
        return min(first, *others, key=place) if others else first


def _cause_of(desync: Desync, nodes: list[Node]) -> Cause:
    sides = sorted(
        [desync.short, desync.long], key=lambda side: side[0].rank not in desync.at_fault
    )
    values = [_value(desync.field, side[0]) for side in sides]
    if desync.field == "count":
        values = [str(desync.counts[side is desync.long]) for side in sides]
    mismatch = Mismatch(desync.field, _labelled(values, sides), desync.at_fault)
    return Cause("mismatch", desync.at_fault, nodes, sides[0][0], mismatch=mismatch, desync=desync)


def _of_reordering(reordering: OrderMismatch) -> Cause:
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
