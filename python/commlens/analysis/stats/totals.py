"""What ran in the whole run, by counters that outlive the events."""

from dataclasses import dataclass

import polars as pl

from commlens.tables.job import Tables
from commlens.tables.ops import IS_MESSAGE

_KEY = ["op", "backend", "group", "group_size"]


@dataclass(frozen=True)
class Total:
    """The counters of one op on one group, which outlast the events that were overwritten."""

    op: str
    backend: str
    group: str | None
    group_size: int | None
    count: int  # a collective once, however many ranks took part
    events: int
    failed: int  # events
    bytes: float  # per rank
    duration_s: float | None  # the mean
    total_duration_s: float | None  # per rank


def find_totals(tables: Tables) -> tuple[Total, ...]:
    """The most time first."""
    events = pl.col("events")
    count = pl.when(IS_MESSAGE.first()).then(events.sum()).otherwise(events.max())
    counts = tables.totals.group_by(*_KEY, "group_id").agg(count=count)
    ranks, timed = pl.col("process").n_unique(), pl.col("timed").cast(pl.Float64).sum()
    duration_s = pl.when(timed > 0).then(pl.col("duration_ns").cast(pl.Float64).sum() / 1e9)
    rows = (
        tables.totals.group_by(_KEY)
        .agg(
            pl.col("events", "failed").sum(),
            bytes=pl.col("bytes").cast(pl.Float64).sum() / ranks,
            duration_s=duration_s / timed,
            total_duration_s=duration_s / ranks,
        )
        .join(counts.group_by(_KEY).agg(pl.col("count").sum()), on=_KEY, nulls_equal=True)
        .sort("total_duration_s", *_KEY, descending=[True, *[False] * len(_KEY)], nulls_last=True)
    )
    return tuple(Total(**row) for row in rows.iter_rows(named=True))
