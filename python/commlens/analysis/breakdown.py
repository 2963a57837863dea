"""Where the time goes: in a step, and by group, site, region or step."""

from dataclasses import dataclass

import polars as pl

from commlens.analysis.ops import count_ops
from commlens.analysis.timeline import Timeline

KEYS = ("group", "site", "region", "step")
_UNIONS = ("exposed_s", "active_s", "blocked_s", "in_flight_s")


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
    exposed_s, active_s, blocked_s, in_flight_s = (pl.col(name).sum() / ranks for name in _UNIONS)
    timed = pl.col("duration_s").count() >= 0.5 * pl.len()
    matched_s = pl.col("duration_s").filter(pl.col("match").is_not_null()).sum()
    matched = timed & (matched_s >= 0.9 * pl.col("duration_s").sum())
    return {
        "wait_s": pl.when(matched).then(exposed_s),
        "transfer_s": pl.when(matched).then(active_s),
        "blocked_s": pl.when(timed).then(blocked_s),
        "overlapped_s": pl.when(timed).then((in_flight_s - blocked_s).clip(0)),
    }


def summarise_steps(timeline: Timeline) -> Steps | None:
    if (iterations := timeline.iterations) is None:
        return None
    durations = iterations.durations
    mean_s = durations.select(pl.col("step_s").mean()).item()
    ranks = timeline.events["process"].n_unique()
    events = timeline.events.join(durations, on="step")
    events = events.filter(pl.col("process").n_unique().over("step") == ranks)
    if events.is_empty():
        return Steps(iterations.count, mean_s, iterations.source)
    steps = events.unique("step")["step_s"]
    times = events.select(**_per_rank(ranks * len(steps))).row(0, named=True)
    idle_s = None
    if times["blocked_s"] is not None:
        idle_s = max(
            (float(steps.sum()) - float(events["in_flight_s"].sum()) / ranks) / len(steps), 0
        )
    estimated = events["estimated"].any()
    return Steps(
        iterations.count, mean_s, iterations.source, **times, idle_s=idle_s, estimated=estimated
    )


def break_down(timeline: Timeline, by: str) -> tuple[Share, ...]:
    """Steps in their order, and anything else by blocked time."""
    if by not in KEYS:
        raise ValueError(f"by={by!r} is not op or one of {', '.join(KEYS)}")
    events = timeline.events
    ranks = pl.col("process").n_unique()
    rows = (
        events.group_by(by)
        .agg(bytes=pl.col("bytes").cast(pl.Float64).sum() / ranks, **_per_rank(ranks))
        .join(count_ops(events, [by]), on=by, nulls_equal=True)
        .sort("blocked_s", by, descending=[True, False], nulls_last=True)
    )
    if by == "step" and timeline.iterations:
        rows = rows.join(timeline.iterations.durations, on="step", how="left").sort("step")
    return tuple(Share(**row) for row in rows.rename({by: "key"}).iter_rows(named=True))
