"""The timeline's open waits as objects, each with its age, and whether that is long."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags
from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.timeline.open_waits import STREAM, Evidence, find_open_waits
from commlens.tables.process import ProcessState

# A rank that has ended will wait no longer, so its wait is long from twice its longest finished
# one. The floor is above the time for which a launcher lets ranks wait after a peer's death.
LEAST_LONG_S = 0.5


class Actor(NamedTuple):
    """One of a rank's threads, or its compute stream."""

    rank: int
    name: str

    @property
    def is_stream(self) -> bool:
        return self.name == STREAM


@dataclass(frozen=True)
class Wait:
    """An actor that is blocked in an op, or a stream that is blocked before it reaches one."""

    actor: Actor
    row: Row
    since_ns: int
    age_s: float | None  # until it failed, or until the rank was last seen
    patience_s: float  # the age from which it is long
    is_seen: bool  # otherwise the actor may not be blocked in this op at all
    is_reached: bool
    messages: tuple[Row, ...]  # others that the actor may be waiting for too

    @property
    def failed(self) -> bool:
        return self.row.status == "failed"

    @property
    def long(self) -> bool:
        """Too long to be the ordinary wait of a job that was read or ended just then."""
        return self.row.timed_out or self.age_s is None or self.age_s >= self.patience_s


def find_waits(job: Job, stuck_after_s: float, *, polled: bool = False) -> dict[Actor, Wait]:
    """A rank's most telling wait comes before its others. `polled` is `find_open_waits`'s."""
    unanswered = _unanswered_launches(job)
    table = find_open_waits(job.ops, job.tables.calls, unanswered, polled=polled)
    if table.is_empty():
        return {}
    positions = pl.concat([table["position"], table["messages"].explode().drop_nulls()])
    status = pl.when(pl.col("status") == "failed").then("status").otherwise(pl.lit("pending"))
    rows = {row.position: row for row in job.rows(job.events[positions].with_columns(status))}

    waits = {}
    for each in table.iter_rows(named=True):
        row, actor = rows[each["position"]], Actor(each["rank"], each["actor"])
        process, failed = job.processes[row.rank], row.status == "failed"
        if not failed and process.state is ProcessState.EXITED and not process.exit_code:
            continue
        until_ns, patience_s = row.end_ns if failed else process.seen_ns, stuck_after_s
        is_reached = each["evidence"] != Evidence.UNREACHED
        if job.has_ended(row.rank) and is_reached:  # earlier waits don't tell how long work takes
            patience_s = min(patience_s, max(2 * each["longest_ns"] / 1e9, LEAST_LONG_S))
        waits[actor] = Wait(
            actor=actor,
            row=row,
            since_ns=each["since_ns"],
            age_s=None if until_ns is None else process.awake_s(each["since_ns"], until_ns),
            patience_s=patience_s,
            is_seen=each["is_seen"],
            is_reached=is_reached,
            messages=tuple(rows[position] for position in each["messages"]),
        )
    return waits


def _unanswered_launches(job: Job) -> Flags:
    """Untimed ops pass for finished, but not those that another member has yet to launch."""
    unanswered = np.zeros(len(job.events), np.bool_)
    launched = job.events.filter("aligned", timing="launch", status="ok")
    if launched.is_empty():
        return unanswered
    least = {}
    for row in job.rows(launched.unique("sequence_key")):
        members = [row.rank, row.peer] if row.is_message else job.members(row)
        known = [rank for rank in members if rank is not None and not job.is_hidden(rank)]
        seen = job.launched_in(row.sequence_key)
        known = [rank for rank in known if rank in seen or not job.processes[rank].dropped]
        least[row.sequence_key] = min((seen.get(rank, 0) for rank in known), default=0)
    answered = pl.col("sequence_key").replace_strict(least, return_dtype=pl.Int64)
    unanswered[launched.filter(pl.col("seq") > answered)["index"]] = True
    return unanswered
