"""Where the time goes: in a step, and by group, site, region or step."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Groups
from commlens.analysis.report.ops import count_ops
from commlens.analysis.timeline.steps import RunSteps
from commlens.analysis.windows.summary import UNIONS, Summary

KEYS = ("group", "site", "region", "step")


@dataclass(frozen=True)
class Steps:
    """Times are means per rank and step, and count what overlaps once."""

    count: int
    mean_s: float | None  # from one step's end to the next's, so the first has no time
    source: str
    wait_s: float | None = None  # blocked while another rank had yet to come
    transfer_s: float | None = None  # something was in flight with every rank there
    idle_s: float | None = None  # nothing was in flight
    blocked_s: float | None = None
    overlapped_s: float | None = None  # something was in flight, and the caller went on
    estimated: bool = False  # some blocking was not seen


@dataclass(frozen=True)
class Share:
    """Bytes and times are totals per rank."""

    key: str | int | None
    count: int
    bytes: float
    wait_s: float | None
    transfer_s: float | None
    blocked_s: float | None
    overlapped_s: float | None
    step_s: float | None = None


def _per_rank(ranks: int | pl.Expr) -> dict[str, pl.Expr]:
    """Null rather than too small, where over a tenth of the time is that of unusable events."""
    exposed_s, active_s, blocked_s, in_flight_s = (pl.col(name).sum() / ranks for name in UNIONS)
    timed = pl.col("known_duration_s").sum() >= 0.5 * pl.col("events").sum()
    matched = timed & (pl.col("matched_s").sum() >= 0.9 * pl.col("duration_s").sum())
    return {
        "wait_s": pl.when(matched).then(exposed_s),
        "transfer_s": pl.when(matched).then(active_s),
        "blocked_s": pl.when(timed).then(blocked_s),
        "overlapped_s": pl.when(timed).then((in_flight_s - blocked_s).clip(0)),
    }


def _step_sums(summary: Summary) -> pl.DataFrame:
    """With how many `ranks` have events in each."""
    rows, sums = summary.cells.rows, summary.sums["steps"]
    steps = np.sort(rows["step"][Groups.of(rows["step"], rows["slot"]).firsts], kind="stable")
    step = sums.keys["step"]
    return sums.frame().with_columns(
        ranks=steps.searchsorted(step, "right") - steps.searchsorted(step)
    )


def summarise_steps(summary: Summary, iterations: RunSteps | None, ranks: int) -> Steps | None:
    if iterations is None:
        return None
    mean_s = float(iterations.lengths_s.mean()) if len(iterations.steps) else None
    steps = _step_sums(summary).filter(ranks=ranks).join(iterations.durations, on="step")
    if steps.is_empty():
        return Steps(iterations.count, mean_s, iterations.source)
    times = steps.select(**_per_rank(ranks * len(steps))).row(0, named=True)
    idle_s = None
    if times["blocked_s"] is not None:
        idle = (pl.col("step_s") - pl.col("in_flight_s") / ranks).mean().clip(0)
        idle_s = steps.select(idle).item()
    estimated = bool(steps["estimated"].sum())
    return Steps(
        iterations.count, mean_s, iterations.source, **times, idle_s=idle_s, estimated=estimated
    )


def break_down(
    uses: pl.DataFrame, summary: Summary, iterations: RunSteps | None, by: str
) -> tuple[Share, ...]:
    """Steps in their order, and anything else by blocked time."""
    if by == "step" and iterations:
        steps = _step_sums(summary).with_columns(step=pl.when(pl.col("step") >= 0).then("step"))
        ranks = pl.col("ranks").first()
        rows = steps.group_by("step").agg(
            pl.col("count").sum().cast(pl.Int64), pl.col("bytes").sum() / ranks, **_per_rank(ranks)
        )
        rows = rows.join(iterations.durations, on="step", how="left").sort("step")
    else:
        uses, ranks = uses.with_columns(step=pl.lit(None, pl.Int64)), pl.col("slot").n_unique()
        total_bytes = (pl.col("bytes").cast(pl.Float64) * pl.col("events")).sum()
        rows = (
            uses.group_by(by)
            .agg(bytes=total_bytes / ranks, **_per_rank(ranks))
            .join(count_ops(uses, [by]), on=by, nulls_equal=True)
            .sort("blocked_s", by, descending=[True, False], nulls_last=True)
        )
    return tuple(Share(**row) for row in rows.rename({by: "key"}).iter_rows(named=True))
