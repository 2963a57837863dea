"""The wait-for graph. A rank waits in a meeting, and a meeting waits for the ranks that keep it.

With ops as nodes of their own, a collective of n ranks takes n edges, and not n squared.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from commlens.analysis.diagnosis.job import Job, Row
from commlens.analysis.diagnosis.waits import Wait
from commlens.tables import Life


@dataclass(eq=False)
class Meeting:
    """A collective or a message, and where its members are."""

    row: Row  # of the first rank found waiting in it
    waiters: list[int] = field(default_factory=list)
    inside: dict[int, Row] = field(default_factory=dict)  # who has launched it, and not finished
    finished: list[int] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)
    hidden: list[int] = field(default_factory=list)
    kept_by: list[int] = field(default_factory=list)
    numbered: bool = True


Node = int | Meeting


class Graph:
    def __init__(self, job: Job, waits: Mapping[int, Wait], dead: Iterable[int]) -> None:
        """The `dead` wait for nobody."""
        self._job, self._waits, self._dead = job, waits, set(dead)
        self._meetings: dict[tuple[int, int | None, int | None], Meeting] = {}
        rows = [row for wait in waits.values() for row in (wait.row, *wait.older)]
        self._read_lanes(rows)

        self.meeting_of = {
            rank: self._meet(wait.row) for rank, wait in waits.items() if rank not in self._dead
        }
        for rank, meeting in self.meeting_of.items():
            meeting.waiters.append(rank)
        for meeting in self.meetings:
            if not meeting.kept_by and not meeting.finished and meeting.numbered:
                meeting.kept_by = self._held_by_messages(meeting) or meeting.hidden
        for meeting in self.meetings:
            if meeting.row.any_source:
                # Any one sender would do, and those who wait themselves can't be it.
                free = [rank for rank in meeting.kept_by if rank not in self.meeting_of]
                meeting.kept_by = free or meeting.kept_by
            for rank in meeting.kept_by:
                if self.meeting_of.get(rank) is meeting:
                    del self.meeting_of[rank]
                    meeting.waiters.remove(rank)

    @property
    def meetings(self) -> list[Meeting]:
        return list(dict.fromkeys(self.meeting_of.values()))

    def after(self, node: Node) -> list[Node]:
        if isinstance(node, Meeting):
            return list(node.kept_by)
        return [self.meeting_of[node]] if node in self.meeting_of else []

    def before(self, node: Node) -> list[Node]:
        return list(node.waiters if isinstance(node, Meeting) else self.keeps.get(node, ()))

    @cached_property
    def keeps(self) -> dict[int, list[Meeting]]:
        """By rank, the meetings that wait for it."""
        meetings: dict[int, list[Meeting]] = {}
        for meeting in self.meetings:
            for rank in meeting.kept_by:
                meetings.setdefault(rank, []).append(meeting)
        return meetings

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

    def knots(self) -> Iterator[list[Node]]:
        """The strongly connected components that have a cycle, by Kosaraju's method."""
        order: list[Node] = []
        seen: set[Node] = set()
        stack: list[tuple[Node, bool]] = [(rank, False) for rank in self.meeting_of]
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
                knot = [first]
                for node in knot:
                    fresh = [earlier for earlier in self.before(node) if earlier in seen]
                    seen.difference_update(fresh)
                    knot += fresh
                if len(knot) > 1:
                    yield knot

    def shortest_cycle(self, rank: int) -> list[int]:
        """Takes a rank of a knot."""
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

    def _read_lanes(self, rows: list[Row]) -> None:
        job = self._job
        wanted = pl.DataFrame(
            [(row.lane, row.seq) for row in rows],
            schema={"lane": pl.UInt64, "seq": pl.Int64},
            orient="row",
        ).unique()
        counts = job.counts.join(wanted, on="lane", how="semi").select("lane", "rank", "count")
        self._counts = {(lane, rank): count or 0 for lane, rank, count in counts.rows()}
        self._aligned = {lane for lane, _ in self._counts}
        same = job.events.join(wanted, on=["lane", "seq"], how="semi", nulls_equal=True)
        # Nobody saw an untimed op end, except in a dump.
        launched = (pl.col("timing") == "launch") & pl.col("seq").is_not_null()
        same = same.filter((pl.col("status") != "ok") | (launched & ~pl.col("dumped")))
        self._unfinished = {
            (row.lane, row.seq, row.rank): row for row in job.rows(same.sort("index").reverse())
        }
        any_source = job.events.filter(
            pl.col("message"), pl.col("peer").is_null(), pl.col("status") == "pending"
        )
        self._listening = {(row.group_id, row.tag, row.rank) for row in job.rows(any_source)}

    def _meet(self, row: Row) -> Meeting:
        alone = row.seq is None and (row.peer is None or row.refused)
        key = (row.lane, row.seq, row.rank if alone else None)
        if key not in self._meetings:
            meeting = self._meetings[key] = Meeting(row, inside={row.rank: row})
            meeting.numbered = row.lane in self._aligned and not row.refused
            if meeting.numbered:
                self._locate_members(meeting)
                meeting.kept_by = self._keepers(meeting)
        return self._meetings[key]

    def _locate_members(self, meeting: Meeting) -> None:
        job, row = self._job, meeting.row
        others = job.members(row) if row.peer is None else [row.peer]
        for rank in others:
            if rank == row.rank:
                continue
            if theirs := self._unfinished.get((row.lane, row.seq, rank)):
                meeting.inside[rank] = theirs
            elif (row.seq is not None and self._counts.get((row.lane, rank), 0) >= row.seq) or (
                row.op == "send" and (row.group_id, row.tag, rank) in self._listening
            ):
                meeting.finished.append(rank)
            elif job.is_hidden(rank) and (rank in job.processes or rank in self._took_part):
                meeting.hidden.append(rank)
            else:
                meeting.absent.append(rank)

    def _keepers(self, meeting: Meeting) -> list[int]:
        job, rows = self._job, meeting.inside.values()
        started = any(row.start_ns is not None for row in rows)
        failures = [(job.time_s(r.rank, r.end_ns), r.rank) for r in rows if r.error and r.end_ns]
        gave_up_s, quitter = min(failures, default=(None, 0))

        def keeps(row: Row) -> bool:
            wait = self._waits.get(row.rank)
            if row.rank in self._dead or job.life(row.rank) is Life.STOPPED:
                return True
            if gave_up_s is not None:
                lateness_s = job.time_s(row.rank, row.launch_ns) - gave_up_s
                if lateness_s > job.slack_s(row.rank, quitter):
                    return True
            if row.device == "cpu" or row.start_ns is not None:
                return False
            # Its GPU has not come to the op.
            return started or (wait is not None and wait.row.number < row.number)

        keepers = meeting.absent + [row.rank for row in rows if keeps(row)]
        return keepers or [rank for rank in meeting.finished if rank in self._dead]

    def _held_by_messages(self, meeting: Meeting) -> list[int]:
        """With everyone in the op, some may still be held up by an earlier message, unseen."""
        held = []
        for rank in list(meeting.waiters):
            earlier = (self._meet(row) for row in self._waits[rank].older)
            if cause := next((each for each in earlier if set(each.kept_by) - {rank}), None):
                held.append(rank)
                meeting.waiters.remove(rank)
                cause.waiters.append(rank)
                self.meeting_of[rank] = cause
        return held

    @cached_property
    def _took_part(self) -> set[int]:
        """The ranks that must have run an op, whether or not they have a record here."""
        job = self._job
        done = job.events.filter(pl.col("timing") != "launch", status="ok")
        done = done.filter(pl.col("together") | (pl.col("message") & ~pl.col("sends")))
        return {
            rank
            for row in job.rows(done.unique("lane"))
            for rank in (job.members(row) if row.peer is None else [row.peer])
        }
