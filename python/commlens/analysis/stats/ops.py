"""Counts, sizes, times and bandwidths per op."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from commlens.analysis.ops.calls import KIND
from commlens.analysis.windows.summary import BANDWIDTHS, MEANS, Summary
from commlens.analysis.windows.sums import quantiles
from commlens.tables.ops import IS_MESSAGE

_PERCENTILES = (0.01, 0.5, 0.9, 0.99)


@dataclass(frozen=True)
class Spread:
    """The mean and some percentiles of a bandwidth."""

    mean: float
    p01: float
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class OpKey:
    """The fields that ops must share to be in one row of the report."""

    op: str
    backend: str
    group: str | None
    group_size: int | None
    dtype: str | None
    bytes: int | None  # null in a trace without shapes


@dataclass(frozen=True)
class OpRow(OpKey):
    """One row of the report's table of ops.

    A time is the mean per rank and op. A duration's parts add up to it if they are known for all
    its events, and never to more.
    """

    count: int  # a collective once, however many ranks took part
    events: int  # once per rank
    failed: int  # events
    pending: int  # events
    duration_s: float | None
    max_duration_s: float | None
    total_duration_s: float | None  # per rank; ops in flight together each count in full
    upper_bound: bool  # some ends were only seen later, as when the caller came to wait
    wait_s: float | None
    queue_s: float | None
    transfer_s: float | None
    algbw_bytes_per_s: Spread | None
    busbw_bytes_per_s: Spread | None
    raw_busbw_bytes_per_s: Spread | None
    min_bytes: int | None  # less than `bytes` only in a row that folds many sizes
    baseline_share: float | None = None  # its median busbw over the baseline's
    # The parts of `count` and of `total_duration_s` that are in the steps after the warm-up.
    steady_count: float = 0
    steady_duration_s: float | None = None
    steady_exposed_s: float | None = None
    exposed_s: float | None = None  # the part of `total_duration_s` with no work beside it


def count_ops(uses: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """What can't be matched by number happened at least as often as any one rank saw it."""
    keys = list(dict.fromkeys([*by, "group_id", "op"]))
    by_rank = uses.group_by(*dict.fromkeys([*keys, "rank"])).agg(
        pl.col("events", "operations").sum()
    )
    sequences = by_rank.group_by(keys).agg(
        pl.col("events", "operations").sum(), seen=pl.col("events").max()
    )
    # An operation of several hosts or ranks is counted on one of them only.
    operations = "seen" if {"host", "rank"} & {*by} else pl.max_horizontal("operations", "seen")
    count = pl.when(IS_MESSAGE).then("events").otherwise(operations)
    return sequences.group_by(by).agg(count=count.sum())


def summarise_ops(
    uses: pl.DataFrame, summary: Summary, *, max_sizes: int | None = None
) -> tuple[OpRow, ...]:
    """The most time first. An op with more than `max_sizes` sizes gets a row per factor of 16."""
    size = sized = pl.when(pl.col("size") >= 0).then("size").otherwise(None)
    if max_sizes is not None:
        magnitude = -1 - (size.clip(1).log(16) + 1e-9).floor().cast(pl.Int64)
        size = pl.when(size.n_unique().over("kind") > max_sizes).then(magnitude).otherwise(size)
    uses = uses.with_columns(row_size=size)
    uses = uses.with_columns(row=pl.struct("kind", "row_size").rank("dense").cast(pl.Int64) - 1)
    timed = pl.col("known_duration_s").sum() > 0
    ranks = pl.col("rank").n_unique()
    key = [*KIND, "row_size"]
    rows = (
        uses.group_by("row")
        .agg(
            pl.col(key).first(),
            pl.col("events", "failed", "pending").sum(),
            **op_means(),
            bytes=sized.max(),
            min_bytes=sized.min(),
            max_duration_s=pl.when(timed).then(pl.col("max_duration_s").max()),
            total_duration_s=pl.when(timed).then(pl.col("duration_s").sum() / ranks),
            steady_duration_s=pl.when(timed).then(pl.col("steady_s").sum() / ranks),
            exposed_s=pl.when(timed).then(pl.col("exposed_s").sum() / ranks),
            steady_exposed_s=pl.when(timed).then(pl.col("steady_exposed_s").sum() / ranks),
            steady_count=pl.col("steady_events").sum() / pl.col("events").sum(),
            upper_bound=pl.col("upper_bounds").sum() > 0,
        )
        .join(count_ops(uses, ["row"]), on="row")
        .with_columns(pl.col("steady_count") * pl.col("count"))
        .sort(
            [pl.col("total_duration_s").round(9), "count", *key],
            descending=[True, True, *[False] * len(key)],
            nulls_last=True,
        )
        .drop("row_size")
    )
    keys = uses.select("kind", "size", "row")
    spreads = {name: quantiles(summary.sums[name], keys, _PERCENTILES) for name in BANDWIDTHS}
    results = []
    for row in rows.iter_rows(named=True):
        index = row.pop("row")
        for name in BANDWIDTHS:
            mean = row.pop(name)
            row[f"{name}_bytes_per_s"] = mean and Spread(mean, *spreads[name][index].tolist())
        results.append(OpRow(**row))
    return tuple(results)


def op_means() -> dict[str, pl.Expr]:
    """Each of `MEANS` over some rows of `uses`, of all the events that it is known for.

    The parts of a duration can be known for fewer events than the duration itself, and those may be
    the longer ones. So the parts are cut to what the duration leaves room for.
    """
    means = {name: pl.col(name).sum() / pl.col(f"known_{name}").sum() for name in MEANS}
    duration_s, wait_s = means["duration_s"], means["wait_s"]
    matched_s = pl.col("matched_s").sum() / pl.col("known_wait_s").sum()
    room_s = pl.min_horizontal(duration_s, matched_s - wait_s).clip(0)
    transfer_s = means["transfer_s"].clip(upper_bound=room_s)
    queue_s = means["queue_s"].clip(upper_bound=room_s - transfer_s)
    wait_s = wait_s.clip(upper_bound=duration_s - (queue_s + transfer_s).fill_nan(0))
    # The parts are on the common clock, and a duration on its rank's own, which drifts a little.
    all_split = pl.col("known_transfer_s").sum() == pl.col("known_duration_s").sum()
    parts_s = wait_s + queue_s + transfer_s
    means["duration_s"] = pl.when(all_split).then(parts_s).otherwise(duration_s)
    means |= {"wait_s": wait_s, "queue_s": queue_s, "transfer_s": transfer_s}
    return {
        name: pl.when(pl.col(f"known_{name}").sum() > 0).then(mean) for name, mean in means.items()
    }


def shared_busbw(uses: pl.DataFrame) -> float | None:
    """PARAM's figure: a rank's bus bytes over the time that it had any of them in flight."""
    ranks = (
        uses.group_by("process_index")
        .agg(pl.col("moved", "busy_s").sum())
        .filter(pl.col("busy_s") > 0)
    )
    return ranks.select((pl.col("moved") / pl.col("busy_s")).mean()).item()  # type: ignore[no-any-return]
