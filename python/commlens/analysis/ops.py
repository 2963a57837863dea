"""Counts, sizes and times per op."""

from dataclasses import dataclass

import polars as pl

from commlens.tables import Tables

_ROW = ["op", "backend", "group", "group_size", "dtype", "bytes"]
_NEEDED = [
    *_ROW,
    *["rank", "group_id", "seq", "seq_aligned", "status", "timing", "async_op"],
    *["start_ns", "end_ns"],
]


@dataclass(frozen=True)
class OpRow:
    op: str
    backend: str
    group: str | None
    group_size: int | None
    dtype: str | None
    bytes: int
    count: int  # a collective once, however many ranks took part
    events: int  # once per rank
    failed: int  # events
    pending: int  # events
    duration_s: float | None  # the mean of the events that succeeded and were timed
    max_duration_s: float | None
    total_duration_s: float | None  # per rank; ops in flight together each count in full
    upper_bound: bool  # some ends were only seen when the caller came to wait


def summarise_ops(tables: Tables) -> tuple[OpRow, ...]:
    """The most time first."""
    collective = ~pl.col("op").is_in(["send", "recv"])
    matched = collective & pl.col("seq_aligned") & pl.col("seq").is_not_null()
    duration_s = pl.when(pl.col("status") == "ok").then(pl.col("end_ns") - pl.col("start_ns")) / 1e9
    events = (
        tables.events(_NEEDED)
        .lazy()
        .with_columns(seq=pl.when(matched).then("seq"), duration_s=duration_s)
        # Ranks of an uneven collective differ in size, but it is one op, as large as the largest.
        .with_columns(
            bytes=pl.when(matched)
            .then(pl.col("bytes").max().over("group_id", "seq", "op", "seq_aligned"))
            .otherwise("bytes")
        )
    )
    # What can't be matched by number happened at least as often as any one rank saw it.
    counts = (
        events.with_columns(seen=pl.len().over(*_ROW, "group_id", "rank"))
        .group_by(*_ROW, "group_id")
        .agg(
            count=pl.when(collective.first())
            .then(pl.max_horizontal(pl.col("seq").drop_nulls().n_unique(), pl.col("seen").max()))
            .otherwise(pl.len())
        )
        .group_by(_ROW)
        .agg(pl.col("count").sum())
    )
    timed = pl.col("duration_s").is_not_null()
    rows = (
        events.group_by(_ROW)
        .agg(
            events=pl.len(),
            failed=(pl.col("status") == "failed").sum(),
            pending=(pl.col("status") == "pending").sum(),
            duration_s=pl.col("duration_s").mean(),
            max_duration_s=pl.col("duration_s").max(),
            total_duration_s=pl.when(timed.any()).then(
                pl.col("duration_s").sum() / pl.col("rank").n_unique()
            ),
            upper_bound=(timed & (pl.col("timing") == "observed") & pl.col("async_op")).any(),
        )
        .join(counts, on=_ROW, nulls_equal=True)
        .sort(
            ["total_duration_s", "count", *_ROW],
            descending=[True, True, *[False] * len(_ROW)],
            nulls_last=True,
        )
    )
    return tuple(OpRow(**row) for row in rows.collect().iter_rows(named=True))
