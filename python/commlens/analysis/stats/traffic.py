"""Who sends how much to whom, for the ops that say so."""

from dataclasses import dataclass

import polars as pl

_IMBALANCE = 2  # times the median rank


@dataclass(frozen=True)
class Flow:
    """The bytes that one rank sent to another over the run."""

    sender: int
    receiver: int
    bytes: int


@dataclass(frozen=True)
class Imbalance:
    """The rank that receives the most in a group's all-to-alls, over the whole run."""

    group: str | None
    rank: int
    received_bytes: int
    others_bytes: int  # the median of the group's other ranks


def exchanges_of(uses: pl.DataFrame, parts: pl.DataFrame) -> pl.DataFrame:
    """The `bytes` of all-to-alls that ended well, by `call`, `side` and `other` rank."""
    done = pl.col("events") - pl.col("failed") - pl.col("pending")
    calls = uses.filter(op="all_to_all").group_by("call", "group_id", "group").agg(done=done.sum())
    parts = parts.filter(pl.col("other") != pl.col("rank")).join(
        calls.filter(pl.col("done") > 0), on="call"
    )
    return parts.with_columns(bytes=pl.col("part") * pl.col("done"))


def find_traffic(uses: pl.DataFrame, exchanges: pl.DataFrame) -> tuple[Flow, ...]:
    """Each side gives a count; the larger is right where the other's record is short or missing."""
    messages = uses.filter(pl.col("peer") >= 0).drop_nulls("bytes")
    views = []
    for side, op, ends in (
        ("input", "send", ("sender", "receiver")),
        ("output", "recv", ("receiver", "sender")),
    ):
        done = pl.col("events") - pl.col("failed") - pl.col("pending") * (op == "recv")
        size = pl.col("bytes").cast(pl.Float64) * done
        seen = [
            exchanges.filter(side=side).select("rank", "other", "bytes"),
            messages.filter(op=op).select("rank", other="peer", bytes=size),
        ]
        sums = pl.concat(seen).group_by("rank", "other").agg(pl.col("bytes").sum())
        named = sums.rename(dict(zip(("rank", "other"), ends, strict=True)))
        views.append(named.select("sender", "receiver", "bytes"))
    flows = pl.concat(views).group_by("sender", "receiver").max().filter(pl.col("bytes") > 0)
    return tuple(Flow(a, b, round(size)) for a, b, size in flows.sort("sender", "receiver").rows())


def find_imbalances(exchanges: pl.DataFrame) -> tuple[Imbalance, ...]:
    """The worst first."""
    received = exchanges.filter(side="output").group_by("group_id", "group", "rank")
    groups = (
        received.agg(pl.col("bytes").sum())
        .sort("bytes", "rank", descending=[True, False])
        .group_by("group_id", "group")
        .agg(pl.col("rank", "bytes").first(), others=pl.col("bytes").slice(1).median())
        .filter(pl.col("bytes") >= _IMBALANCE * pl.col("others"), pl.col("bytes") > 0)
        .sort("bytes", "rank", descending=[True, False])
    )
    return tuple(
        Imbalance(group, rank, round(most), round(others))
        for _, group, rank, most, others in groups.rows()
    )
