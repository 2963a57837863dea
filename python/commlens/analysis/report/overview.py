"""What a page shows beyond the report, cut down to a size that can be drawn."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Floats
from commlens.analysis.model.findings import ExcessWork
from commlens.analysis.report.building import Report

MAX_RANK_ROWS, MAX_STEP_COLUMNS, MAX_TRAFFIC_ROWS = 1024, 300, 256
MAX_TIMELINE_RANKS, MAX_TIMELINE_EVENTS = 32, 10_000
_MAX_STEP_POINTS = 5000


@dataclass(frozen=True)
class Matrix:
    """A row or column may stand for several ranks or steps, and is named for the first."""

    rows: list[int]
    columns: list[int]
    values: Floats
    rows_merged: int
    columns_merged: int


@dataclass(frozen=True)
class Overview:
    blame_s: Matrix | None  # by rank and step; the largest of what is merged
    traffic_bytes: Matrix | None  # by sender and receiver; the sum
    steps: pl.DataFrame  # `step`, `step_s`; the longest of what is merged
    worst_step: int | None
    events: pl.DataFrame  # of the worst step, or of the run, for some ranks


def worst_step_of(report: Report, durations: pl.DataFrame) -> int | None:
    """The longest, of those that a rank held up if there are any."""
    slow = durations.filter(pl.col("step").is_in([step.step for step in report.slow_steps]))
    ranked = (durations if slow.is_empty() else slow).sort("step_s")
    return ranked["step"][-1] if len(ranked) else None


def build_overview(
    report: Report, excess: ExcessWork | None, durations: pl.DataFrame, events: pl.DataFrame
) -> Overview:
    """`events` are a timeline's, and hold the worst step."""
    worst = worst_step_of(report, durations)
    bucket = pl.int_range(pl.len()) * _MAX_STEP_POINTS // pl.len().clip(1)
    steps = durations.filter(pl.col("step_s") == pl.col("step_s").max().over(bucket))
    events = events if worst is None else events.filter(step=worst)
    return Overview(_blame(excess), _traffic(report), steps, worst, _excerpt(report, events))


def _blame(excess: ExcessWork | None) -> Matrix | None:
    if excess is None:
        return None
    values, steps = excess.seconds.clip(0).T, excess.steps
    down, across = -(-len(values) // MAX_RANK_ROWS), -(-len(steps) // MAX_STEP_COLUMNS)
    values = np.maximum.reduceat(values, np.arange(0, len(values), down))
    values = np.maximum.reduceat(values, np.arange(0, len(steps), across), axis=1)
    return Matrix(excess.ranks[::down].tolist(), steps[::across].tolist(), values, down, across)


def _traffic(report: Report) -> Matrix | None:
    size = report.world_size
    flows = np.array([(f.sender, f.receiver, f.bytes) for f in report.traffic], np.float64).reshape(
        -1, 3
    )
    flows = flows[((flows[:, :2] >= 0) & (flows[:, :2] < size)).all(axis=1)]
    if not len(flows):
        return None
    merged = -(-size // MAX_TRAFFIC_ROWS)
    firsts = list(range(0, size, merged))
    values = np.zeros((len(firsts), len(firsts)))
    np.add.at(values, tuple((flows[:, :2] // merged).astype(np.int64).T), flows[:, 2])
    return Matrix(firsts, firsts, values, merged, merged)


def _excerpt(report: Report, events: pl.DataFrame) -> pl.DataFrame:
    """The stragglers and their neighbours, and ranks from all over."""
    present = events["process"].unique().sort().to_list()
    near = [each.rank + gap for gap in (0, -1, 1) for each in report.stragglers[:4]]
    spread = present[:: max(len(present) // MAX_TIMELINE_RANKS, 1)]
    ranks = list(dict.fromkeys([*(rank for rank in near if rank in present), *spread]))
    events = events.filter(pl.col("process").is_in(ranks[:MAX_TIMELINE_RANKS]))
    return events.top_k(MAX_TIMELINE_EVENTS, by="duration_s").sort("process", "begin")
