"""Finds groups whose transfers are slow, which is another matter than a rank that comes late."""

from dataclasses import dataclass

import polars as pl

_MIN_OPS = 5
_MIN_SLOWDOWN = 1.5
_MIN_RUN_SHARE = 0.02
_MIN_EXTRA_S = 0.001  # per op


@dataclass(frozen=True)
class SlowGroup:
    group: str | None
    ranks: tuple[int, ...]
    op: str
    bytes: int
    transfer_s: float  # the median
    others_transfer_s: float  # the same, in groups of its size that run this op at this size
    delay_s: float  # the difference, over the whole run


def find_slow_groups(events: pl.DataFrame) -> tuple[SlowGroup, ...]:
    """The worst first, each with its worst op. Sends and recvs are compared pair by pair."""
    like = ["op", "backend", "label", "group_size", "operation_bytes"]
    unnamed = pl.col("group").str.starts_with("group_")
    run_s = events.select(pl.col("end").max() - pl.col("begin").min()).item() or 0
    groups = (
        events.filter(pl.col("busbw").is_not_null(), pl.col("op") != "send")
        .with_columns(
            label=pl.when(~unnamed).then("group"),
            receiver=pl.when(pl.col("peer").is_not_null()).then("rank"),
        )
        .group_by(*like, "group_id", "group", "receiver", "peer")
        .agg(
            pl.col("transfer_s").median(),
            ops=pl.col("match").n_unique(),
            ranks=pl.col("rank").append(pl.col("peer")).drop_nulls().unique().sort(),
        )
        .filter(pl.col("ops") >= _MIN_OPS)
        .with_columns(others_s=pl.col("transfer_s").quantile(0.5, "lower").over(like))
        .with_columns(extra_s=pl.col("transfer_s") - pl.col("others_s"))
        .with_columns(delay_s=pl.col("extra_s") * pl.col("ops"))
        .filter(
            pl.col("transfer_s") >= _MIN_SLOWDOWN * pl.col("others_s"),
            pl.col("extra_s") >= _MIN_EXTRA_S,
            pl.col("delay_s") >= _MIN_RUN_SHARE * run_s,
        )
        .sort("delay_s", descending=True)
        .unique(["group_id", "receiver", "peer"], keep="first", maintain_order=True)
    )
    names = ["group", "ranks", "op", "operation_bytes", "transfer_s", "others_s", "delay_s"]
    return tuple(
        SlowGroup(group, tuple(ranks), *rest) for group, ranks, *rest in groups.select(names).rows()
    )
