"""Counts, sizes, times and bandwidths per op."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from commlens.analysis.intervals import with_fresh_part
from commlens.analysis.op_table import IS_MESSAGE

_KIND = ["op", "backend", "group", "group_size", "dtype"]
_BANDWIDTHS = ("algbw", "busbw", "raw_busbw")


@dataclass(frozen=True)
class Spread:
    mean: float
    p01: float
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class OpKey:
    """What a row of ops stands for."""

    op: str
    backend: str
    group: str | None
    group_size: int | None
    dtype: str | None
    bytes: int | None  # null in a trace without shapes


@dataclass(frozen=True)
class OpRow(OpKey):
    """A time is the mean per rank and op, of the events for which it is known."""

    count: int  # a collective once, however many ranks took part
    events: int  # once per rank
    failed: int  # events
    pending: int  # events
    duration_s: float | None
    max_duration_s: float | None
    total_duration_s: float | None  # per rank; ops in flight together each count in full
    upper_bound: bool  # some ends were only seen when the caller came to wait
    wait_s: float | None
    queue_s: float | None
    transfer_s: float | None
    algbw_bytes_per_s: Spread | None
    busbw_bytes_per_s: Spread | None
    raw_busbw_bytes_per_s: Spread | None
    min_bytes: int | None  # less than `bytes` only in a row that folds many sizes
    baseline_share: float | None = None  # its median busbw over the baseline's


def count_ops(events: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """What can't be matched by number happened at least as often as any one rank saw it."""
    lane = list(dict.fromkeys([*by, "group_id", "op"]))
    distinct = pl.col("operation").drop_nulls().n_unique()
    return (
        events.with_columns(seen=pl.len().over(*lane, "rank"))
        .group_by(lane)
        .agg(pl.col("seen").max(), distinct=distinct, events=pl.len())
        .with_columns(
            count=pl.when(IS_MESSAGE)
            .then("events")
            .otherwise(pl.max_horizontal("distinct", "seen"))
        )
        .group_by(by)
        .agg(pl.col("count").sum())
    )


def summarise_ops(events: pl.DataFrame, *, max_sizes: int | None = None) -> tuple[OpRow, ...]:
    """The most time first. An op with more than `max_sizes` sizes gets a row per factor of 16."""
    size = pl.col("operation_bytes")
    if max_sizes is not None:
        magnitude = -1 - (size.clip(1).log(16) + 1e-9).floor().cast(pl.Int64)
        size = pl.when(size.n_unique().over(_KIND) > max_sizes).then(magnitude).otherwise(size)
    events = events.with_columns(size=size)
    key = [*_KIND, "size"]
    timed = pl.col("duration_s").is_not_null()
    rows = (
        events.group_by(key)
        .agg(
            pl.col("duration_s", "wait_s", "queue_s", "transfer_s").mean(),
            *(_spread(name) for name in _BANDWIDTHS),
            bytes=pl.col("operation_bytes").max(),
            min_bytes=pl.col("operation_bytes").min(),
            events=pl.len(),
            failed=(pl.col("status") == "failed").sum(),
            pending=(pl.col("status") == "pending").sum(),
            max_duration_s=pl.col("duration_s").max(),
            total_duration_s=pl.when(timed.any()).then(
                pl.col("duration_s").sum() / pl.col("rank").n_unique()
            ),
            upper_bound=(timed & (pl.col("timing") == "observed") & pl.col("async_op")).any(),
        )
        .join(count_ops(events, key), on=key, nulls_equal=True)
        .sort(
            ["total_duration_s", "count", *key],
            descending=[True, True, *[False] * len(key)],
            nulls_last=True,
        )
        .drop("size")
    )
    results = []
    for row in rows.iter_rows(named=True):
        for name in _BANDWIDTHS:
            spread = row.pop(name)
            row[f"{name}_bytes_per_s"] = None if spread["mean"] is None else Spread(**spread)
        results.append(OpRow(**row))
    return tuple(results)


def _spread(name: str) -> pl.Expr:
    values = pl.col(name)
    percentiles = [values.quantile(n / 100, "linear").alias(f"p{n:02}") for n in (1, 50, 90, 99)]
    return pl.struct(values.mean().alias("mean"), *percentiles).alias(name)


def shared_busbw(events: pl.DataFrame) -> float | None:
    """PARAM's figure: a rank's bus bytes over the time that it had any of them in flight."""
    used = events.drop_nulls("raw_busbw")
    ranks = (
        with_fresh_part(used, "busy_s", pl.col("start"), pl.col("end"))
        .group_by("process")
        .agg(pl.col("moved", "busy_s").sum())
        .filter(pl.col("busy_s") > 0)
    )
    return ranks.select((pl.col("moved") / pl.col("busy_s")).mean()).item()  # type: ignore[no-any-return]
