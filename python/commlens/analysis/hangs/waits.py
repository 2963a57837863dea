"""Finds the op that each rank is held up in."""

from dataclasses import dataclass

import polars as pl

from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.ops.calls import MAIN_THREAD
from commlens.analysis.timeline.waits import SEEN_BLOCKING
from commlens.tables.process import ProcessState

LEAST_LONG_S = 0.5  # of a rank that has since ended

# How sure it is that an unfinished op holds its rank up. The surest is the rank's wait.
_FAILED, _BLOCKED, _FUTURE, _UNSEEN, _IDLE = range(5)


@dataclass(frozen=True)
class Wait:
    row: Row
    since_ns: int
    age_s: float | None  # until it failed, or until the rank was last seen
    patience_s: float  # the age from which it is long
    guessed: bool  # the rank may not be blocked on it at all
    older: tuple[Row, ...]  # messages that may hold the rank up unseen

    @property
    def failed(self) -> bool:
        return self.row.status == "failed"

    @property
    def long(self) -> bool:
        """Too long to be the ordinary wait of a job that was read or ended just then."""
        return self.row.timed_out or self.age_s is None or self.age_s >= self.patience_s


def find_waits(job: Job, stuck_after_s: float, *, idle_too: bool = False) -> dict[int, Wait]:
    """By rank. With `idle_too`, a collective counts though nobody was seen to wait for it."""
    events = _unfinished(job)
    if events.is_empty():
        return {}
    events = events.join(_rank_figures(job), on="process").filter(rank=pl.col("newest_rank"))
    aside = job.threads.gather(events["call"]) != MAIN_THREAD
    events = events.with_columns(hold=_hold(), aside=aside)
    # Where several threads of a rank wait, the main one's wait is what holds the job up.
    is_sure = pl.col("hold") <= _FUTURE
    events = events.drop_nulls("hold").sort(~is_sure, "aside", "hold", "number")
    if not idle_too:
        events = events.filter(pl.col("hold") != _IDLE)
    heads = events.unique("rank", keep="first", maintain_order=True)
    unseen = events.filter(hold=_UNSEEN).unique(
        ["rank", "sequence_key"], keep="first", maintain_order=True
    )
    older: dict[int, list[Row]] = {}
    for row in job.rows(unseen):
        older.setdefault(row.rank, []).append(row)

    waits = {}
    for row, head in zip(job.rows(heads), heads.iter_rows(named=True), strict=True):
        process = job.processes[row.rank]
        if (
            row.status == "pending"
            and process.state is ProcessState.EXITED
            and not process.exit_code
        ):
            continue
        since_ns = _since_ns(head)
        until_ns = row.end_ns if row.status == "failed" else process.seen_ns
        patience_s = stuck_after_s
        if job.has_ended(row.rank):
            patience_s = min(patience_s, max(2 * (head["longest_ns"] or 0) / 1e9, LEAST_LONG_S))
        waits[row.rank] = Wait(
            row=row,
            since_ns=since_ns,
            age_s=None if until_ns is None else process.awake_s(since_ns, until_ns),
            patience_s=patience_s,
            guessed=head["hold"] > _BLOCKED or (head["on_host"] and head["overtaken"]),
            older=tuple(each for each in older.get(row.rank, ()) if each.number < row.number),
        )
    return waits


def _since_ns(head: dict[str, int]) -> int:
    if head["hold"] > _BLOCKED:
        return max(head["last_launch_ns"], head["last_end_ns"] or 0)
    since_ns = head["blocked_start_ns"] or head["launch_ns"]
    # A host launches far ahead of its GPU.
    return since_ns if head["on_host"] else max(since_ns, head["last_end_ns"] or 0)


def _hold() -> pl.Expr:
    message, on_host = pl.col("message"), pl.col("on_host")
    blocked = SEEN_BLOCKING.fill_null(~message)
    listener = message & on_host & pl.col("overtaken")  # on a thread of its own
    waits_seen = pl.col("async_op").is_not_null() & (on_host | (pl.col("timing") == "device"))
    # A host launches far ahead of its GPU, which may still be busy with earlier work.
    is_followed = ~on_host & pl.col("times_exact") & (pl.col("timing") != "launch")
    unreached = is_followed & pl.all_horizontal(pl.col("start_ns", "blocked_start_ns").is_null())
    return (
        pl.when(listener)
        .then(None)
        .when(pl.col("status") == "failed")
        .then(_FAILED)
        # As in the first message to a peer, which holds the host until that peer has come.
        .when(pl.col("dispatching"))
        .then(_BLOCKED)
        .when(unreached & ~message)
        .then(_IDLE)
        .when(unreached)
        .then(pl.when(blocked).then(_IDLE))
        .when(blocked & (pl.col("timing") != "launch"))
        .then(_BLOCKED)
        .when(pl.col("future_taken") | (~message & (pl.col("timing") == "launch")))
        .then(_FUTURE)
        .when(message)
        .then(pl.when(~waits_seen | blocked).then(_UNSEEN))
        .otherwise(_IDLE)
    )


def _rank_figures(job: Job) -> pl.DataFrame:
    ended = pl.col("status") == "ok"
    # Ranks come to a group's first op as they happen to start.
    blocked_ns = (pl.col("end_ns") - pl.col("blocked_start_ns")).filter(ended & (pl.col("seq") > 1))
    return job.events.group_by("process").agg(
        newest_rank=pl.col("rank").last(),
        last_launch_ns=pl.col("launch_ns").max(),
        last_end_ns=pl.col("end_ns").filter(ended).max(),
        longest_ns=blocked_ns.max(),
    )


def _unfinished(job: Job) -> pl.DataFrame:
    """Less the failures that a rank got over, and with the launches that can't have finished."""
    events = job.events
    unfinished = pl.concat([events.filter(pl.col("status") != "ok"), _unanswered_launches(job)])
    if (unfinished["status"] == "failed").any():
        # By label, since a job may get over a failure by making its groups again.
        labels = job.tables.calls["group"].hash()
        events = events.with_columns(label=labels.gather(events["call"]))
        last_ok = events.filter(status="ok").group_by("process", "label")
        unfinished = (
            unfinished.with_columns(label=labels.gather(unfinished["call"]))
            .join(last_ok.agg(ok_ns=pl.col("launch_ns").max()), on=["process", "label"], how="left")
            .filter(
                (pl.col("status") != "failed")
                | ~(pl.col("ok_ns") >= pl.coalesce("end_ns", "launch_ns")).fill_null(False)
            )
        )
    if unfinished.is_empty():
        return unfinished
    launches = events.select("process", later_ns="launch_ns")
    launches = launches.filter(pl.col("later_ns") == pl.col("later_ns").cum_max().over("process"))
    # Only another thread launches an op while this one is blocked.
    until_ns = pl.col("end_ns").fill_null(2**63 - 1)
    return (
        unfinished.with_columns(until_ns=until_ns)
        .sort("until_ns")
        .join_asof(
            launches, left_on="until_ns", right_on="later_ns", by="process", check_sortedness=False
        )
        .with_columns(overtaken=(pl.col("later_ns") > pl.col("blocked_start_ns")).fill_null(False))
    )


def _unanswered_launches(job: Job) -> pl.DataFrame:
    """Untimed ops pass for finished, but not those that another member has yet to launch."""
    launched = job.events.filter("aligned", timing="launch", status="ok")
    if launched.is_empty():
        return launched
    sequence_keys = launched.unique("sequence_key")
    counts: dict[int, dict[int, int]] = {}
    for sequence_key, rank, count in (
        job.counts.select("sequence_key", "rank", "count").drop_nulls().rows()
    ):
        counts.setdefault(sequence_key, {})[rank] = count
    least = {}
    for row in job.rows(sequence_keys):
        members = [row.rank, row.peer] if row.is_message else job.members(row)
        known = [rank for rank in members if rank is not None and not job.is_hidden(rank)]
        seen = counts.get(row.sequence_key, {})
        known = [rank for rank in known if rank in seen or not job.processes[rank].dropped]
        least[row.sequence_key] = min((seen.get(rank, 0) for rank in known), default=0)
    table = pl.DataFrame(
        {"sequence_key": pl.Series(list(least), dtype=pl.Int64), "least": list(least.values())}
    )
    ahead = launched.join(table, on="sequence_key").filter(pl.col("seq") > pl.col("least"))
    return ahead.drop("least").with_columns(status=pl.lit("pending"))
