"""Follows the waits to their causes, and says which of those are findings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from commlens.analysis.diagnosis.deadlocks import blame_knot
from commlens.analysis.diagnosis.deaths import find_own_deaths
from commlens.analysis.diagnosis.findings import Link
from commlens.analysis.diagnosis.graph import Graph, Node, PendingOp
from commlens.analysis.diagnosis.job import Job, Row
from commlens.analysis.diagnosis.mismatches import Mismatch
from commlens.analysis.diagnosis.shifts import find_shift
from commlens.analysis.diagnosis.waits import Wait
from commlens.tables.job import Life

_MAX_SHIFT_SEARCHES = 32
_CLEAR_LEAD_S = 1.0


@dataclass
class Cause:
    kind: str
    ranks: list[int]
    nodes: list[Node]  # whoever waits for these is held up by it
    row: Row | None = None  # the op that it is about
    pending: PendingOp | None = None
    suspected: bool = False
    mismatch: Mismatch | None = None
    shift: int = 0
    cycle: list[int] = field(default_factory=list)
    link: Link | None = None


class Causes:
    def __init__(self, job: Job, waits: Mapping[int, Wait], mismatches: list[Mismatch]) -> None:
        self._job, self._waits, self._mismatches = job, waits, mismatches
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
        causes = [self._of_mismatch(mismatch) for mismatch in self._mismatches]
        explained = {node for cause in causes for node in cause.nodes}
        # Past a shift, who is absent from an op of that group says nothing more.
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
        return _merged(causes)

    def _is_long(self, nodes: list[Node]) -> bool:
        return any(self._waits[rank].long for rank in self.graph.held_up_by(nodes))

    def _is_open(self, ranks: list[int], waiters: list[int]) -> bool:
        """Whether it may still pass by itself."""
        over = any(self._job.has_ended(rank) for rank in (*ranks, *waiters))
        return not over and not any(self._waits[rank].failed for rank in waiters)

    def _of_mismatch(self, mismatch: Mismatch) -> Cause:
        row = mismatch.sides[next(iter(mismatch.sides))][0]
        nodes: list[Node] = [
            pending
            for pending in self.graph.pending_ops
            if pending.row.lane == row.lane
            and pending.row.seq is not None
            and (
                pending.row.seq == row.seq or (mismatch.shifts and pending.row.seq > (row.seq or 0))
            )
        ]
        cause = Cause("mismatch", mismatch.at_fault, nodes, row, mismatch=mismatch)
        if row.is_message or mismatch.field == "splits":
            return cause
        for rank in mismatch.at_fault:
            own = next(side for side in mismatch.sides.values() if rank in (r.rank for r in side))
            others = [each for side in mismatch.sides.values() if side is not own for each in side]
            if shifted := self._of_shift(rank, mismatch.at_fault, others, nodes):
                return shifted
        return cause

    def _of_shift(
        self, rank: int, suspects: list[int], others: list[Row], nodes: list[Node]
    ) -> Cause | None:
        """Those of `suspects` that came from the same line as `rank` went astray with it."""
        self._searches += 1
        if self._searches > _MAX_SHIFT_SEARCHES or others[0].is_message:
            return None
        if not (found := find_shift(self._job, rank, others)):
            return None
        rows, shift = found
        row = next(row for row in rows if row.rank == rank)
        mismatch = Mismatch.among("site", [(each.site or "?", each) for each in rows])
        astray = sorted({each.rank for each in rows if each.site == row.site} & set(suspects))
        return Cause("mismatch", astray, nodes, row, mismatch=mismatch, shift=shift)

    def _of_deaths(self) -> Iterator[Cause]:
        job = self._job
        alike = defaultdict(list)
        for rank in sorted(self.dead):
            alike[job.life(rank), job.processes[rank].exit_code].append(rank)
        for (life, _), ranks in alike.items():
            pending_ops = [each for rank in ranks for each in self.graph.blocks.get(rank, ())]
            pending = self._longest(pending_ops)
            row = pending.row if pending else job.last_rows.get(ranks[0])
            cause = Cause("dead", ranks, list(ranks), row, pending)
            if life is Life.KILLED and not pending_ops:
                cause.suspected = self._only_just_first(ranks)
            yield cause

    def _only_just_first(self, ranks: list[int]) -> bool:
        """A starved process also stops beating a little before those that it is killed with."""
        job = self._job
        others = job.processes.keys() - set(ranks)
        if not others or any(job.life(rank) is not Life.KILLED for rank in others):
            return False
        return max(map(job.end_s, others)) - min(map(job.end_s, ranks)) < _CLEAR_LEAD_S

    def _of_knots(self, explained: set[Node]) -> Iterator[Cause]:
        graph = self.graph
        for knot in graph.knots():
            ranks = [node for node in knot if isinstance(node, int)]
            if explained.intersection(knot) or not any(self._waits[rank].long for rank in ranks):
                continue
            at_fault = blame_knot(self._job, graph, self._waits, knot)
            cycle = graph.shortest_cycle(at_fault[0])
            shifts = (
                self._of_shift(rank, pending.absent, list(pending.inside.values()), knot)
                for rank in cycle
                for pending in graph.blocks[rank]
                if rank in pending.absent and pending in knot
            )
            guessed = any(self._waits[rank].guessed for rank in cycle)
            yield next(filter(None, shifts), None) or Cause(
                "deadlock",
                at_fault,
                knot,
                self._waits[at_fault[0]].row,
                suspected=guessed and self._is_open(ranks, ranks),
                cycle=cycle,
            )

    def _of_absences(self, moot: set[PendingOp], blamed: set[int]) -> Iterator[Cause]:
        job, graph = self._job, self.graph
        alike = defaultdict(list)
        for rank, pending_ops in sorted(graph.blocks.items()):
            pending_ops = [pending for pending in pending_ops if pending not in moot]
            if rank in self.dead or rank in blamed or not pending_ops or self._is_held(rank):
                continue
            if self._kept_them_waiting(rank, pending_ops):
                pending = self._longest(pending_ops) or pending_ops[0]
                late = rank in pending.inside and pending.inside[rank].device == "cpu"
                stalled = rank in pending.inside and (job.life(rank) is Life.STOPPED or not late)
                alike[pending, job.life(rank), stalled, rank in pending.hidden].append(rank)
        for (pending, _, stalled, hidden), ranks in alike.items():
            others = list(pending.inside.values())
            lacks_it = ranks[0] in pending.absent and ranks[0] in job.processes
            if lacks_it and (shifted := self._of_shift(ranks[0], ranks, others, [])):
                shifted.nodes += shifted.ranks
                yield shifted
                ranks = sorted(set(ranks) - set(shifted.ranks))
            if ranks:
                suspected = hidden or self._is_open(ranks, pending.waiters)
                kind = "stalled" if stalled else "missing"
                yield Cause(kind, ranks, list(ranks), pending.row, pending, suspected)

    def _is_held(self, rank: int) -> bool:
        """A rank in an op that is about to end is merely busy."""
        pending = self.graph.pending_op_of.get(rank)
        wait = self._waits.get(rank)
        return bool(pending and wait and (pending.blocked_on or wait.long or wait.failed))

    def _kept_them_waiting(self, rank: int, pending_ops: list[PendingOp]) -> bool:
        job = self._job
        if not job.has_ended(rank):
            return self._is_long(list(pending_ops))
        end_s = job.end_s(rank)
        waiters = [waiter for pending in pending_ops for waiter in pending.waiters]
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


def _merged(causes: list[Cause]) -> list[Cause]:
    """One fault can show in many places: the same line, say, on one rank of each group."""
    merged: dict[object, Cause] = {}
    for cause in causes:
        key: object = id(cause)
        if cause.kind == "stalled" and cause.row and cause.pending and not cause.link:
            row = cause.row
            key = (row.op, row.group, row.seq, row.site, bool(cause.pending.finished))
            key = (key, cause.suspected, bool(cause.pending.blocked_on))
        if (kept := merged.setdefault(key, cause)) is not cause:
            kept.ranks = sorted({*kept.ranks, *cause.ranks})
            kept.nodes += cause.nodes
    return list(merged.values())
