"""Says which step each event is in, and how long each step took."""

from dataclasses import dataclass

import polars as pl

from commlens.analysis.clocks import Clocks
from commlens.analysis.op_table import IS_MESSAGE
from commlens.analysis.period import find_step_ends
from commlens.tables import Tables


@dataclass(frozen=True)
class Iterations:
    source: str
    count: int
    durations: pl.DataFrame  # `step`, `step_s`; from one end to the next, unless starts are known


def with_steps(
    events: pl.DataFrame, tables: Tables, clocks: Clocks
) -> tuple[pl.DataFrame, Iterations | None]:
    """A rank that marks no steps gets those of the lowest rank that does, or else inferred ones."""
    if count := max(process.steps for process in tables.processes):
        source = tables.step_source
        ends = clocks.align(tables.steps.rename({"rank": "process"}), "start", "end")
    else:
        source = "inferred"
        ends = _infer(events).with_columns(start=pl.lit(None, pl.Float64))
        count = len(ends)
    if not count:
        return events, None

    follows = (pl.col("step").diff() == 1) & (pl.col("process").diff() == 0)
    start = pl.coalesce("start", pl.when(follows).then(pl.col("end").shift()))
    durations = ends.with_columns(step_s=pl.col("end") - start).drop_nulls("step_s")
    durations = durations.group_by("step").agg(pl.col("step_s").mean()).sort("step")
    lead = ends.filter(pl.col("process") == pl.col("process").min()).sort("end")
    if len(lead):
        numbers = pl.concat([lead["step"], lead["step"].tail(1) + 1])
        by_time = numbers.gather(lead["end"].search_sorted(events["begin"], side="left"))
        # A rank can enter a collective before the lead has left the last one, but it is one op in
        # one step. Ops that don't hold their ranks together stay in step with those around them.
        joint = pl.col("operation").is_not_null() & ~IS_MESSAGE & ~pl.col("future_taken")
        latest = pl.when(joint).then(pl.col("by_time").max().over("operation"))
        step = pl.coalesce("step", latest, "by_time")
        events = events.with_columns(by_time=by_time).with_columns(step=step).drop("by_time")
    return events, Iterations(source, count, durations)


def _infer(events: pl.DataFrame) -> pl.DataFrame:
    own = events.filter(pl.col("process") == pl.col("process").min())
    positions = find_step_ends(own) if len(own) else None
    last_ops = own[[] if positions is None else positions]
    step = pl.int_range(pl.len(), dtype=pl.Int64)
    return last_ops.select("process", step=step, end=pl.coalesce("end", "begin").cum_max())
