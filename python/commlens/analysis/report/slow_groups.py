"""Finds groups whose transfers are slow, which is another matter than a rank that comes late."""

from dataclasses import dataclass

import polars as pl

from commlens.analysis.windows.summary import Summary
from commlens.analysis.windows.sums import quantiles
from commlens.tables.groups import GIVEN_LABEL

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


def find_slow_groups(uses: pl.DataFrame, summary: Summary) -> tuple[SlowGroup, ...]:
    """The worst first, each with its worst op. Sends and recvs are compared pair by pair."""
    like = ["op", "backend", "label", "group_size", "size"]
    key = ["flow", "peer", "size"]
    flows = (
        uses.filter(pl.col("known_busbw") > 0, pl.col("op") != "send")
        .group_by(*key, "rank")
        .agg(
            pl.col("op", "backend", "group_id", "group", "group_size").first(),
            pl.col("known_busbw").sum(),
        )
        .group_by(key)
        .agg(
            pl.exclude("rank", "known_busbw").first(),
            ops=pl.col("known_busbw").max(),
            ranks=pl.col("rank"),
        )
        .with_columns(row=pl.int_range(pl.len()))
    )
    medians_s = quantiles(summary.sums["transfer_s"], flows.select(*key, "row"), [0.5])[:, 0]
    paired = pl.col("peer") >= 0
    groups = (
        flows.with_columns(
            transfer_s=medians_s,
            label=GIVEN_LABEL,
            receiver=pl.when(paired).then(pl.col("ranks").list.first()),
            ranks=pl.when(paired).then(pl.concat_list("ranks", "peer")).otherwise("ranks"),
        )
        .filter(pl.col("ops") >= _MIN_OPS)
        .with_columns(others_s=pl.col("transfer_s").quantile(0.5, "lower").over(like))
        .with_columns(extra_s=pl.col("transfer_s") - pl.col("others_s"))
        .with_columns(delay_s=pl.col("extra_s") * pl.col("ops"))
        .filter(
            pl.col("transfer_s") >= _MIN_SLOWDOWN * pl.col("others_s"),
            pl.col("extra_s") >= _MIN_EXTRA_S,
            pl.col("delay_s") >= _MIN_RUN_SHARE * (summary.ended_s - summary.began_s),
        )
        .sort("delay_s", *key, descending=True)
        .unique(["group_id", "receiver", "peer"], keep="first", maintain_order=True)
    )
    names = ["group", "ranks", "op", "size", "transfer_s", "others_s", "delay_s"]
    return tuple(
        SlowGroup(group, tuple(sorted(set(ranks))), *rest)
        for group, ranks, *rest in groups.select(names).rows()
    )
