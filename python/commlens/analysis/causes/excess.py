"""What slow ranks did, less what peer ranks did at the same positions."""

import polars as pl

from commlens.analysis.causes.probes import UNSAMPLED

_BUSY = 0.25  # of its time, from which a thread is taken to work and not just to poll
_BUSIER = 2  # times as often as on peer ranks
IS_HELPED = pl.col("helper_busy") >= _BUSY

Excess = pl.DataFrame
"""Rows by rank and time: `process_index`, `kind`, `stack`, `module`, `thread`, and `excess_s`.

`factor` is what a second of the row counts for: 1 on the slow side, and below 0 on the other.
"""


def excess_of(probes: pl.DataFrame, *, sampled: bool) -> Excess:
    """Where ranks are `sampled`, only the work counts that has samples throughout."""
    slow = pl.col("slow")
    if sampled:
        known = (pl.col("stack") != UNSAMPLED) | (pl.col("kind") == "device")
        probes = probes.filter(known.all().over("unit"))
    slow_units, baseline_units = (
        pl.col("unit").filter(side).n_unique().over("position").cast(pl.Float64)
        for side in (slow, ~slow)
    )
    factor = pl.when(slow).then(1.0).otherwise(-slow_units / baseline_units)
    return split_by_state(probes.with_columns(factor=factor).filter(baseline_units > 0))


def split_by_state(probes: pl.DataFrame) -> Excess:
    """A thread's time is its code's, unless it waits for a CPU or for the GIL."""
    on_host = pl.col("kind") != "device"
    waiting = pl.col("wait") * on_host
    asleep = (1 - pl.col("cpu") - pl.col("wait")).clip(0) * (pl.col("kind") == "code")
    helped = asleep * IS_HELPED * _helpers_are_busier(probes)

    def part(share: pl.Expr, **columns: pl.Expr) -> Excess:
        rows = probes.with_columns(excess_s=pl.col("length_s") * pl.col("factor") * share)
        rows = rows.with_columns(thread=pl.lit(None, pl.String)).with_columns(**columns)
        rows = rows.select(
            "process_index", "kind", "stack", "module", "thread", "excess_s", "factor"
        )
        return rows.filter(pl.col("excess_s") != 0)

    return pl.concat(
        [
            part(1 - waiting - helped - pl.col("gpu_busy")),
            part(pl.col("gpu_busy"), kind=pl.lit("device")),
            part(waiting, kind=pl.lit("cpu_contention")),
            part(helped, stack=pl.col("helper"), thread=pl.col("helper_name")),
        ]
    )


def _helpers_are_busier(probes: pl.DataFrame) -> bool:
    """A thread that is as busy everywhere is not what sets the slow ranks apart."""
    rate = (IS_HELPED * pl.col("length_s")).sum() / pl.col("length_s").sum()
    rates = dict(probes.group_by("slow").agg(rate).rows())
    return bool(rates.get(True, 0) > _BUSIER * rates.get(False, 1))
