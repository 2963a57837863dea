"""Where the time goes: in a step, and by group, line, purpose, step and the like."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import polars as pl

from commlens.analysis.arrays import Groups
from commlens.analysis.stats.ops import count_ops
from commlens.analysis.steps.pace import SlowerFrom, find_slower_from
from commlens.analysis.steps.run_steps import RunSteps
from commlens.analysis.windows.summary import UNIONS, Summary

KEYS = ("group", "site", "region", "step", "user_site", "purpose", "module", "host", "rank")


@dataclass(frozen=True)
class Steps:
    """A job's step time, and where it goes.

    All but `count` leave the warm-up out. Times are per rank and step, and overlaps count once.
    """

    count: int
    mean_s: float | None  # from one step's end to the next's, so the first has no time
    source: str
    wait_s: float | None = None  # blocked while another rank had yet to come
    transfer_s: float | None = None  # something was in flight with every rank there
    idle_s: float | None = None  # nothing was in flight
    blocked_s: float | None = None
    overlapped_s: float | None = None  # something was in flight, and work went on beside it
    estimated: bool = False  # some blocking was not seen
    warmup: int = 0  # steps at the start
    median_s: float | None = None
    p90_s: float | None = None
    between_s: float | None = None  # the part of `mean_s` that lies between two steps
    between_after: tuple[int, ...] = ()  # the steps after which it does
    microbatches: int | None = None
    sure: bool = True  # not if the ops that they were inferred from also fit other steps
    slower_from: SlowerFrom | None = None
    exposed_s: float | None = None  # something was in flight, and no work went on beside it


@dataclass(frozen=True)
class StepShare:
    """The same figures as a `Share` has, per rank and step, without start-up and warm-up."""

    count: float
    bytes: float
    wait_s: float | None
    transfer_s: float | None
    blocked_s: float | None
    overlapped_s: float | None
    exposed_s: float | None


@dataclass(frozen=True)
class Share:
    """One row of `report --by`. Its bytes and times are totals per rank."""

    key: str | int | None
    count: int
    bytes: float
    wait_s: float | None
    transfer_s: float | None
    blocked_s: float | None
    overlapped_s: float | None
    step_s: float | None = None
    exposed_s: float | None = None
    per_step: StepShare | None = None  # None without steps, and for a row that is a step


def _per_rank(ranks: int | pl.Expr, prefix: str = "") -> dict[str, pl.Expr]:
    """Null rather than too small, where over a tenth of the time is that of unusable events."""
    for_peers_s, exposed_s, active_s, blocked_s, in_flight_s = (
        pl.col(prefix + name).sum() / ranks for name in UNIONS
    )
    timed = pl.col("known_duration_s").sum() >= 0.5 * pl.col("events").sum()
    matched = timed & (pl.col("matched_s").sum() >= 0.9 * pl.col("duration_s").sum())
    return {
        "wait_s": pl.when(matched).then(for_peers_s),
        "exposed_s": pl.when(timed).then(exposed_s),
        "transfer_s": pl.when(matched).then(active_s),
        "blocked_s": pl.when(timed).then(blocked_s),
        "overlapped_s": pl.when(timed).then((in_flight_s - exposed_s).clip(0)),
    }


def _step_sums(summary: Summary) -> pl.DataFrame:
    """With how many `ranks` have events in each."""
    rows, sums = summary.stats, summary.sums["steps"]
    steps = np.sort(
        rows["step"][Groups.of(rows["step"], rows["process_index"]).firsts], kind="stable"
    )
    step = sums.keys["step"]
    return sums.frame().with_columns(
        ranks=steps.searchsorted(step, "right") - steps.searchsorted(step)
    )


def summarise_steps(summary: Summary, steps: RunSteps, ranks: int) -> Steps | None:
    if steps.source is None:
        return None
    steady, known = steps.steady, np.unique(steps.boundaries.step)
    numbers = steps.steps[steady]
    lengths_s, between_s = steps.lengths_s[steady], steps.between_s[steady]
    known = known[steps.is_chosen(known)]
    count = steps.count if steps.chosen is None else len(known)
    if not len(numbers):
        return Steps(count, None, steps.source, sure=steps.sure)
    return Steps(
        count=count,
        mean_s=float(lengths_s.mean()),
        source=steps.source,
        **_step_times(_step_sums(summary).filter(ranks=ranks), steps, ranks),
        warmup=int((known < min(steps.warmup, numbers[0])).sum()),
        median_s=float(np.median(lengths_s)),
        p90_s=float(np.quantile(lengths_s, 0.9)),
        between_s=float(between_s.mean()),
        between_after=tuple((numbers[between_s > 0] - 1).tolist()),
        microbatches=steps.microbatches,
        sure=steps.sure,
        slower_from=None
        if steps.boundaries.are_served
        else find_slower_from(numbers, lengths_s - between_s),
    )


def _step_times(sums: pl.DataFrame, steps: RunSteps, ranks: int) -> dict[str, Any]:
    steady = steps.durations.filter(pl.col("step").is_in(steps.steady_numbers))
    sums = sums.filter(unsampled=0, failed=0)  # an op that fails outlasts its step
    if (sums := sums.join(steady, on="step", maintain_order="left")).is_empty():
        return {}
    times = sums.select(**_per_rank(ranks * len(sums))).row(0, named=True)
    # A rank's first and last waits can reach beyond the steps, whose ends are one rank's.
    step_s = float(steps.lengths_s[steps.steady].mean())
    times = {name: time_s and min(time_s, step_s) for name, time_s in times.items()}
    if times["blocked_s"] is not None:
        idle = (pl.col("step_s") - pl.col("in_flight_s") / ranks).mean().clip(0)
        times["idle_s"] = sums.select(idle).item()
    return times | {"estimated": bool(sums["estimated"].sum())}


def break_down(
    uses: pl.DataFrame, summary: Summary, run_steps: RunSteps, steady_steps: int, by: str
) -> tuple[Share, ...]:
    """Steps and ranks in their order, and anything else by blocked time."""
    if by == "step" and run_steps.found:
        steps = _step_sums(summary).with_columns(step=pl.when(pl.col("step") >= 0).then("step"))
        ranks = pl.col("ranks").first()
        rows = steps.group_by("step").agg(
            pl.col("count").sum().cast(pl.Int64), pl.col("bytes").sum() / ranks, **_per_rank(ranks)
        )
        rows = rows.join(run_steps.durations, on="step", how="left").sort("step")
    else:
        uses, ranks = (
            uses.with_columns(step=pl.lit(None, pl.Int64)),
            pl.col("process_index").n_unique(),
        )
        size, cells = pl.col("bytes").cast(pl.Float64), ranks * steady_steps
        figures = _per_rank(cells, "steady_") | {
            "count": pl.col("steady_events").sum() / cells,
            "bytes": (size * pl.col("steady_events")).sum() / cells,
        }
        per_step = pl.struct(each.alias(name) for name, each in figures.items())
        total_bytes = (size * pl.col("events")).sum()
        rows = (
            uses.group_by(by)
            .agg(bytes=total_bytes / ranks, **_per_rank(ranks), per_step=per_step)
            .join(count_ops(uses, [by]), on=by, nulls_equal=True)
            .sort("blocked_s", by, descending=[True, False], nulls_last=True)
        )
        if run_steps.found and steady_steps:
            blocked_s = pl.col("per_step").struct.field("blocked_s")
            rows = rows.sort(blocked_s, descending=True, nulls_last=True, maintain_order=True)
        else:
            rows = rows.drop("per_step")
        rows = rows.sort(by) if by == "rank" else rows
    return msgspec.convert(rows.rename({by: "key"}).to_dicts(), tuple[Share, ...])
