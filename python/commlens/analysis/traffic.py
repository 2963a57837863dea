"""Who sends how much to whom, for the ops that say so."""

import itertools
from dataclasses import dataclass

import polars as pl

from commlens.tables import Tables

_IMBALANCE = 2  # times the median rank


@dataclass(frozen=True)
class Flow:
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


def parts_of(tables: Tables, *only: pl.Expr) -> pl.DataFrame:
    """A row per all-to-all `call`, `side` and `other` rank, with the `part` in bytes."""
    calls = tables.calls.with_row_index("call").filter(*only, op="all_to_all")
    calls = calls.with_columns(pl.col("call").cast(pl.Int64))
    sides = {side: _elements(side) for side in ("input", "output")}
    larger = pl.max_horizontal(_sizes(side).list.sum() for side in sides)
    calls = calls.with_columns(**sides, item_bytes=(pl.col("bytes") / larger).fill_nan(0))
    members = pl.DataFrame(
        [
            (group_id, position, rank)
            for (group_id, size) in calls.select("group_id", "group_size").unique().rows()
            for position, rank in enumerate(
                itertools.islice(itertools.chain(*tables.members.get(group_id, ())), size)
            )
        ],
        schema={"group_id": pl.String, "position": pl.Int64, "other": pl.Int64},
        orient="row",
    ).unique(["group_id", "position"])
    return (
        calls.unpivot(
            list(sides), index=["call", "rank", "group_id", "item_bytes"], variable_name="side"
        )
        .filter(pl.col("value").list.len() > 0)
        .with_columns(position=pl.int_ranges(pl.col("value").list.len()))
        .explode("value", "position")
        .join(members, on=["group_id", "position"])
        .select("call", "rank", "side", "other", part=pl.col("value") * pl.col("item_bytes"))
        .filter(pl.col("part").is_finite())
    )


def _sizes(side: str) -> pl.Expr:
    product = pl.element().cast(pl.Float64).product()
    return pl.col(f"{side}_shapes").list.eval(pl.element().list.eval(product).list.first())


def _elements(side: str) -> pl.Expr:
    """How many go to, or come from, each member."""
    sizes = _sizes(side)
    even = pl.int_ranges(pl.col("group_size").fill_null(0)) * 0 + 1
    splits = pl.coalesce(f"{side}_splits", even).cast(pl.List(pl.Float64))
    per_split = (sizes.list.first() / splits.list.sum()).fill_nan(0)
    return pl.when(sizes.list.len() > 1).then(sizes).otherwise(splits * per_split)


def summarise_calls(parts: pl.DataFrame) -> pl.DataFrame:
    """Per call, the larger of what it sends to and gets from other ranks."""
    to_others = pl.col("part").filter(pl.col("other") != pl.col("rank")).sum()
    return (
        parts.group_by("call", "side")
        .agg(exchanged=to_others, has_empty_part=(pl.col("part") == 0).any())
        .group_by("call")
        .agg(pl.col("exchanged").max(), pl.col("has_empty_part").any())
    )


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
