"""Unions of intervals."""

from collections.abc import Sequence

import polars as pl


def with_fresh_part(
    frame: pl.DataFrame, name: str, start: pl.Expr, end: pl.Expr, by: Sequence[str] = ("process",)
) -> pl.DataFrame:
    """Adds how much of each interval no earlier one covers, so that a sum is a union's length.

    It is 0 where either bound is null.
    """
    parts = (
        frame.select(*by, low=start, high=end, row=pl.int_range(pl.len()))
        .filter(pl.col("high") > pl.col("low"))
        .sort(*by, "low")
    )
    covered = pl.col("high").cum_max().shift().over(by)
    fresh = (pl.col("high") - pl.max_horizontal("low", covered)).clip(0)
    lengths = pl.zeros(len(frame), pl.Float64, eager=True).alias(name)
    return frame.with_columns(lengths.scatter(parts["row"], parts.select(fresh).to_series()))
