"""Unions of intervals."""

from collections.abc import Sequence

import polars as pl


def latest_earlier(end: str, by: Sequence[str]) -> pl.Expr:
    """How far the intervals in earlier rows reach. Null in the first row of each `by`."""
    return pl.col(end).cum_max().shift().over(by)


def with_fresh_part(frame: pl.DataFrame, name: str, start: pl.Expr, end: pl.Expr) -> pl.DataFrame:
    """Adds how much of each interval its process's earlier ones leave uncovered.

    So a sum is a union's length. It is 0 where either bound is null.
    """
    parts = (
        frame.select("process", low=start, high=end, row=pl.int_range(pl.len()))
        .filter(pl.col("high") > pl.col("low"))
        .sort("process", "low")
    )
    covered = latest_earlier("high", ["process"])
    fresh = (pl.col("high") - pl.max_horizontal("low", covered)).clip(0)
    lengths = pl.zeros(len(frame), pl.Float64, eager=True).alias(name)
    return frame.with_columns(lengths.scatter(parts["row"], parts.select(fresh).to_series()))
