"""Notices a DDP model whose gradients are never reduced."""

from collections.abc import Iterator

import polars as pl

from commlens.tables.job import Tables

_LEAST_STEPS = 3  # a record that was read in its first steps may just not have a reduction yet
_SCALAR_BYTES = 8  # an op of this size reduces a loss, and not a gradient
# A job that reduces its gradients by hand moves at least this share of its parameters, even if it
# compresses them or has frozen most of the model.
_LEAST_SHARE = 0.1


def about_ddp(tables: Tables) -> Iterator[str]:
    """Yields a warning if DDP was set up and the optimizer steps, but nothing is reduced."""
    set_up = tables.calls.filter(purpose="ddp_setup", op="broadcast").filter(
        pl.col("group_size") > 1
    )
    steps = tables.optimizer_steps.group_by("rank").len()["len"].max()
    if set_up.is_empty() or not isinstance(steps, int) or steps < _LEAST_STEPS:
        return
    rank, where = set_up.select("rank", "where").row(0)
    reduces = pl.col("op").is_in(["all_reduce", "reduce_scatter", "reduce"])
    calls = tables.calls.filter(reduces, rank=rank)
    if (calls["purpose"] == "ddp_bucket").any():
        return
    largest = calls.select(pl.col("bytes").max()).item() or 0
    per_step = tables.totals.filter(reduces, process=rank)["bytes"].sum() / steps
    parameters = float(set_up.filter(rank=rank)["bytes"].sum())
    if largest <= _SCALAR_BYTES or max(largest, per_step) < _LEAST_SHARE * parameters:
        yield (
            f"DDP was set up at {where} and the optimizer stepped {steps:,} times, but no gradient "
            "was reduced, so the ranks' weights drift apart. Call the DDP model, not its .module"
        )
