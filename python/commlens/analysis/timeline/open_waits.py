"""The open part of the `waits` table: the op that each actor is still blocked in.

An op on the CPU blocks the thread that called it. An op on a GPU blocks the compute stream, once
that has reached it, and the thread only until its launch returns. The host runs ahead of its
GPU, so the ops that it launched last say nothing of where a job hangs.
"""

import enum

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Integers
from commlens.analysis.ops.calls import MAIN_THREAD, THREAD
from commlens.analysis.ops.events import Events
from commlens.analysis.timeline.ops import Ops
from commlens.record import layout
from commlens.tables.ops import IS_MESSAGE
from commlens.tables.store import frame_of_launches

STREAM = "compute stream"
"""The name of the actor that is a rank's GPU. Every other actor has the name of its thread."""

_NEVER_NS = 2**63 - 1


class Evidence(enum.IntEnum):
    """Why an unfinished op is taken to block an actor, from the strongest reason to the weakest."""

    FAILED = enum.auto()  # it failed, and the rank did not recover
    BLOCKED = enum.auto()  # the wait was recorded
    LIKELY = enum.auto()  # its future was taken, or later work on the GPU does not start
    MESSAGE = enum.auto()  # it is a send or recv, in an input that does not show waits
    IN_FLIGHT = enum.auto()  # nobody was seen to wait for it, but a caller may be polling it
    UNREACHED = enum.auto()  # the stream is blocked in earlier work, and not in this op


def find_open_waits(
    ops: Ops, calls: pl.DataFrame, unanswered: Flags, *, polled: bool
) -> pl.DataFrame:
    """Gives a row for each blocked actor. A rank's most telling wait comes before its others.

    `unanswered` marks the untimed ops that pass for finished, though a peer has yet to launch them.
    With `polled`, an op that is merely in flight counts too.

    The columns are `rank`, `actor`, `position` (of the op in `ops`), `evidence`, `is_seen` (the
    actor is known to be blocked), `since_ns`, `longest_ns` (the rank's longest finished wait) and
    `messages`: the positions of other sends and recvs that the actor may be waiting for too.
    """
    if ops.events.ok.all() and not unanswered.any():
        return pl.DataFrame()
    rows = _unfinished(ops, calls, unanswered).with_columns(evidence=_evidence())
    rows = rows.drop_nulls("evidence").filter(polled | (pl.col("evidence") != Evidence.IN_FLIGHT))
    evidence, on_host = pl.col("evidence"), pl.col("on_host")
    is_refused = (pl.col("status") == "failed") & pl.col("seq").is_null()
    is_threads = on_host | pl.col("dispatching") | is_refused
    rows = rows.with_columns(actor=pl.when(is_threads).then("thread").otherwise(pl.lit(STREAM)))
    rows = rows.sort(
        evidence == Evidence.UNREACHED,
        evidence > Evidence.LIKELY,
        pl.col("thread") != MAIN_THREAD,
        "is_queued",
        # A timeout fails all of a group's ops, and an older op of another group came before them.
        pl.when(on_host).then(evidence).otherwise(evidence.clip(Evidence.BLOCKED)),
        "number",
    )
    is_seen = evidence <= Evidence.BLOCKED
    began_ns = pl.coalesce("blocked_start_ns", "launch_ns")
    since_ns = (
        pl.when(is_seen & (pl.col("actor") != STREAM))
        .then(began_ns)
        .when(is_seen | (evidence == Evidence.UNREACHED))
        .then(pl.max_horizontal(began_ns, "last_end_ns"))
        .otherwise(pl.max_horizontal("last_launch_ns", "last_end_ns"))
    )
    # The messages of a batch are waited for together. Where waits don't show, any older one may be.
    is_older = pl.col("number") < pl.col("number").first()
    is_other_message = pl.col("message") & (pl.int_range(pl.len()) > 0)
    is_other_message &= is_seen | ((evidence == Evidence.MESSAGE) & is_older)
    return (
        rows.with_columns(since_ns=since_ns, is_seen=is_seen & ~(on_host & pl.col("overtaken")))
        .unique(["rank", "actor", "sequence_key"], keep="first", maintain_order=True)
        .group_by("rank", "actor", maintain_order=True)
        .agg(
            pl.col("position", "evidence", "is_seen", "since_ns", "longest_ns").first(),
            messages=pl.col("position").filter(is_other_message),
        )
    )


def _evidence() -> pl.Expr:
    """Null for an op that blocks nobody."""
    message, on_host = pl.col("message"), pl.col("on_host")
    is_untimed, is_waited = pl.col("timing") == "launch", pl.col("blocked_start_ns").is_not_null()
    # If the input doesn't say whether a call was asynchronous, only a collective blocks.
    blocks = (~pl.col("async_op") | pl.col("dispatching") | is_waited).fill_null(~message)
    shows_waits = pl.col("async_op").is_not_null() & (on_host | (pl.col("timing") == "device"))

    def follows(condition: pl.Expr, *alike: str) -> pl.Expr:
        last = pl.col("number").filter(condition & pl.col("is_queued")).max().over("rank", *alike)
        return ~on_host & (pl.col("number") < last).fill_null(False)

    return (
        # A recv that listens on a thread of its own may rest for as long as it likes.
        pl.when(message & on_host & pl.col("overtaken"))
        .then(None)
        # The first message to a peer, for example, holds the host until that peer has come.
        .when(pl.col("dispatching") & (pl.col("status") != "failed"))
        .then(Evidence.BLOCKED)
        .when(pl.col("is_queued") & ~is_waited)
        .then(pl.when(~message | blocks | pl.col("waited")).then(Evidence.UNREACHED))
        .when(pl.col("status") == "failed")
        .then(Evidence.FAILED)
        # A group's kernels run in order, so a wait for a later one is a wait for this one.
        .when((blocks & ~is_untimed) | (~message & follows(is_waited, "sequence_key")))
        .then(Evidence.BLOCKED)
        .when(pl.col("future_taken") | (~message & (is_untimed | follows(~message))))
        .then(Evidence.LIKELY)
        .when(message)
        .then(pl.when(~shows_waits | blocks).then(Evidence.MESSAGE))
        .otherwise(Evidence.IN_FLIGHT)
    )


def _unfinished(ops: Ops, calls: pl.DataFrame, unanswered: Flags) -> pl.DataFrame:
    """The ops that may still block an actor, each with what is known of its call and its rank."""
    events = ops.events
    positions = np.flatnonzero(~events.ok | unanswered)
    rows = frame_of_launches(events.launches.take(positions))
    of_calls = calls.select(
        "rank",
        "async_op",
        "times_exact",
        message=IS_MESSAGE,
        on_host=pl.col("device").eq_missing("cpu"),
        thread=THREAD,
    )
    rows = rows.hstack(of_calls[rows["call"]]).with_columns(
        position=positions,
        sequence_key=ops.numbering.sequences.ids[positions],
        is_past=_recovered_from(ops, calls, positions),
    )
    rows = rows.hstack(_by_process(ops)[events.process_index[positions]])
    # A process can have another rank in a later world.
    rows = rows.filter(~pl.col("is_past"), rank=pl.col("newest_rank"))
    is_followed = ~pl.col("on_host") & pl.col("times_exact") & (pl.col("timing") != "launch")
    is_queued = is_followed & pl.col("start_ns").is_null() & ~pl.col("dispatching")
    is_queued &= pl.col("seq").is_not_null() | (pl.col("status") != "failed")
    return _with_overtaken(ops, rows.with_columns(is_queued=is_queued))


def _recovered_from(ops: Ops, calls: pl.DataFrame, positions: Integers) -> Flags:
    """Marks the failed ops after which the rank ran another in a group of the same label.

    It goes by label, since a job may recover by making its groups again.
    """
    events, columns = ops.events, ops.events.columns
    failed = events.status[positions] == layout.FAILED
    if not failed.any():
        return np.asarray(failed)
    labels = calls["group"].hash().rank("dense").to_numpy().astype(np.int64)
    alike = events.grouped_by(lambda uses: (uses.process_index, labels[uses.call]))
    launch_ns, end = columns["launch_ns"].values, columns["end_ns"].take(positions)
    last_ok_ns = alike.max(np.where(events.ok, launch_ns, -_NEVER_NS))[alike.ids[positions]]
    failed_ns = np.where(end.valid, end.values, launch_ns[positions])
    return np.asarray(failed & (last_ok_ns >= failed_ns))


def _by_process(ops: Ops) -> pl.DataFrame:
    """Each process's newest rank, its last launch and end, and its longest finished wait."""
    events, columns = ops.events, ops.events.columns
    end, blocked = columns["end_ns"], columns["blocked_start_ns"]

    def most(values: Integers, counted: Flags | slice = slice(None)) -> Integers:
        found = np.zeros(len(events.arrays.ranks), np.int64)
        np.maximum.at(found, events.process_index[counted], values[counted])
        return found

    return pl.DataFrame(
        {
            "newest_rank": events.calls.rank[events.call[most(np.arange(len(events)))]],
            "last_launch_ns": most(columns["launch_ns"].values),
            "last_end_ns": most(end.values, events.ok & end.valid),
            "longest_ns": most(end.values - blocked.values, is_usual_wait(events)),
        }
    )


def is_usual_wait(events: Events) -> Flags:
    """Marks the finished waits that show how long this job's ranks usually wait.

    A group's first op is left out, since ranks reach it as they happen to start.
    """
    columns = events.columns
    is_timed = columns["end_ns"].valid & columns["blocked_start_ns"].valid
    return np.asarray(events.ok & is_timed & (columns["seq"].values > 1))


def _with_overtaken(ops: Ops, rows: pl.DataFrame) -> pl.DataFrame:
    """Adds whether the process launched an op during the wait, which only another thread can."""
    launches = pl.DataFrame(
        {name: ops.events.columns[name].values for name in ("process", "launch_ns")}
    )
    launches = launches.select(
        pl.col("process").cast(pl.Int64), later_ns=pl.col("launch_ns").cast(pl.Int64)
    )
    launches = launches.filter(pl.col("later_ns") == pl.col("later_ns").cum_max().over("process"))
    return (
        rows.with_columns(until_ns=pl.col("end_ns").fill_null(_NEVER_NS))
        .sort("until_ns")
        .join_asof(
            launches, left_on="until_ns", right_on="later_ns", by="process", check_sortedness=False
        )
        .with_columns(overtaken=(pl.col("later_ns") > pl.col("blocked_start_ns")).fill_null(False))
    )
