"""Divides each event's time into waiting for others, queueing and transfer."""

import polars as pl

from commlens.analysis.intervals import latest_earlier
from commlens.analysis.op_table import BUS_FACTOR, DIRECTION


def with_phases(events: pl.DataFrame) -> pl.DataFrame:
    """Adds `arrival`, `late`, `wait_s`, `queue_s`, `transfer_s` and the bandwidths.

    `late` is the last event of the match to start before this one ended, and `arrival` its start.
    """
    matched = events.drop_nulls("match")
    starts = matched.select("match", arrival="start", late="index").sort("arrival")
    arrivals = (
        matched.select("index", "match", at=pl.max_horizontal("start", "end"))
        .sort("at")
        .join_asof(starts, left_on="at", right_on="arrival", by="match", check_sortedness=False)
        .select("index", "arrival", "late")
    )
    events = events.join(arrivals, on="index", how="left", maintain_order="left")
    seen_late = ~_end_is_true(pl.coalesce("arrival", "start"))
    events = events.with_columns(
        wait_s=pl.col("arrival") - pl.col("start"),
        moved=pl.coalesce("exchanged", pl.col("operation_bytes") * BUS_FACTOR),
        unusable=pl.coalesce("unusable", pl.when(seen_late).then(pl.lit("end_seen_late"))),
    )
    events = events.join(_transfers(events), on="index", how="left", maintain_order="left")

    def rate(size_bytes: str, time_s: str) -> pl.Expr:
        known = (pl.col(size_bytes) > 0) & (pl.col(time_s) > 0)
        return pl.when(known).then(pl.col(size_bytes) / pl.col(time_s))

    return events.with_columns(
        queue_s=(pl.col("end") - pl.col("arrival") - pl.col("transfer_s")).clip(0),
        algbw=rate("operation_bytes", "share_s"),
        busbw=rate("moved", "share_s"),
        raw_busbw=pl.when(_end_is_true(pl.col("start"))).then(rate("moved", "duration_s")),
    )


def _end_is_true(begun: pl.Expr) -> pl.Expr:
    """An observed end counts only if the caller was already blocked: for half the time or more.

    On a GPU, an end is only called observed when it wasn't.
    """
    unwatched_s = pl.col("blocked_start") - begun
    watched = unwatched_s <= pl.col("end") - pl.col("blocked_start")
    return (pl.col("timing") != "observed") | (watched & (pl.col("device") == "cpu")).fill_null(
        False
    )


def _transfers(events: pl.DataFrame) -> pl.DataFrame:
    """Ops of a group that are in flight together share the time by their bytes.

    Nobody can see which of them the backend was working on, and each one's own span would count
    the others' time as its transfer.
    """
    lane = ["process", "group_id", "direction"]
    ops = (
        events.filter(pl.col("unusable").is_null())
        .select(
            *["index", "process", "group_id", "arrival", "end"],
            direction=DIRECTION,
            weight=pl.col("moved").fill_null(0).clip(1),
        )
        .sort(*lane, "arrival")
    )
    overlaps = pl.col("arrival") < latest_earlier("end", lane)
    ops = ops.with_columns(burst=(~overlaps.fill_null(False)).cum_sum())
    union_s = (pl.col("end").max() - pl.col("arrival").min()).over("burst")
    share_s = (union_s * pl.col("weight") / pl.col("weight").sum().over("burst")).clip(0)
    span_s = (pl.col("end") - pl.col("arrival")).clip(0)
    return ops.select("index", share_s=share_s, transfer_s=pl.min_horizontal(share_s, span_s))
