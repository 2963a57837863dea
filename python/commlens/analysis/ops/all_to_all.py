"""How much of an all-to-all goes to each rank, by its shapes and splits."""

import itertools

import polars as pl

from commlens.tables.job import Tables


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
    """Per call, the larger of what it sends to and gets from other ranks, and both in all."""
    to_others = pl.col("part").filter(pl.col("other") != pl.col("rank")).sum()
    return (
        parts.group_by("call", "side")
        .agg(
            exchanged=to_others,
            total=pl.col("part").sum(),
            has_empty_part=(pl.col("part") == 0).any(),
        )
        .group_by("call")
        .agg(
            pl.col("exchanged").max(),
            pl.col("has_empty_part").any(),
            sent=pl.col("total").filter(side="input").first(),
            received=pl.col("total").filter(side="output").first(),
        )
    )
