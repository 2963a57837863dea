"""Decides which ranks really held the job up.

Blame alone would name somebody in every job: one rank is always last, and a pipeline always has
bubbles. But all ranks share the step's time, so a rank that is really slow is also blocked less
than the others are. A rank is named when both signs agree, and the second gives its delay.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from commlens.analysis.blame import trace_blame
from commlens.analysis.offsets import Floats
from commlens.analysis.op_table import IS_MESSAGE
from commlens.analysis.timeline import Timeline

Flags = NDArray[np.bool_]

# In a pipeline, part of the blame is lost among the bubbles on its way back.
_BLAME_LEEWAY = 2
# A steady delay: its least share of a step, and its least size.
_STEADY_SHARE, _STEADY_S = 0.04, 0.001
# A delay in some steps only. The least size is above what a busy scheduler causes.
_SPELL_SHARE, _SPELL_S = 0.05, 0.01
_SPELL_STEPS, _SPELL_RUN_SHARE = 3, 0.02
# A delay in fewer steps than that.
_ONCE_RUN_SHARE, _ONCE_S = 0.1, 0.25


@dataclass(frozen=True)
class Straggler:
    rank: int
    delay_s: float  # over the whole run
    site: str | None  # of the op that it was late for
    op: str
    group: str | None
    steps: tuple[int, ...]  # in which it was late; empty if the job has no steps
    expected_step_s: float | None  # the mean step without this rank's delay
    estimated: bool  # the others' blocking was not seen, but estimated


@dataclass(frozen=True)
class SlowStep:
    """A step, and the rank that held it up most."""

    step: int
    rank: int
    delay_s: float


@dataclass(frozen=True)
class Grid:
    """By step and rank."""

    steps: NDArray[np.int64]
    ranks: NDArray[np.int64]
    step_s: Floats  # NaN for a step that includes start-up or shut-down
    blocked_s: Floats
    hidden_s: Floats  # work before a recv that then had to wait anyway
    blame_s: Floats  # as time of the job, not summed over the ranks that waited

    @cached_property
    def excess_s(self) -> Floats:
        """How much less a rank was blocked than the others."""
        excess_s = _median_of_others(self.blocked_s) - self.blocked_s
        excess_s -= (self.hidden_s - _median_of_others(self.hidden_s)).clip(0)
        return excess_s

    @property
    def delays_s(self) -> Floats:
        return np.minimum(self.excess_s, _BLAME_LEEWAY * self.blame_s)


@dataclass(frozen=True)
class Verdict:
    grid: Grid
    stragglers: tuple[Straggler, ...] = ()  # the worst first
    slow_steps: tuple[SlowStep, ...] = ()
    judged_steps: int = 0  # 0 if the records don't allow a verdict; 1 for a job without steps


def find_stragglers(timeline: Timeline, first_step: int = 0) -> Verdict:
    events = timeline.events.with_columns(
        blame_s=pl.Series(trace_blame(timeline.events)), hidden_s=_hidden_in_bubble()
    )
    events, grid = _tabulate(events.remove(pl.col("step") < first_step), timeline)
    whole = grid.step_s > 0
    if len(grid.ranks) < 2 or not whole.any():
        return Verdict(grid)

    excess_s, delays_s = grid.excess_s, grid.delays_s
    spells, steady = _slow_cells(excess_s[whole], grid.blame_s[whole], grid.step_s[whole])
    slow = np.zeros(excess_s.shape, np.bool_)
    slow[whole] = spells | steady
    spell_s = (delays_s[whole] * spells).sum(axis=0)
    run_s = grid.step_s[whole].sum()
    named = steady.any(axis=0)
    named |= (spells.sum(axis=0) >= _SPELL_STEPS) & (spell_s >= _SPELL_RUN_SHARE * run_s)
    named |= spell_s >= max(_ONCE_RUN_SHARE * run_s, _ONCE_S)

    has_steps = timeline.iterations is not None
    stragglers = [
        _describe(events, grid, excess_s[:, column], slow[:, column], column, has_steps=has_steps)
        for column in np.flatnonzero(named).tolist()
    ]
    slow_s = np.where(slow, delays_s, 0)
    slow_steps = [
        SlowStep(int(step), int(grid.ranks[row.argmax()]), float(row.max()))
        for step, row in zip(grid.steps, slow_s, strict=True)
        if has_steps and row.max() > 0
    ]
    stragglers.sort(key=lambda straggler: -straggler.delay_s)
    return Verdict(grid, tuple(stragglers), tuple(slow_steps), int(whole.sum()))


def _hidden_in_bubble() -> pl.Expr:
    """A later stage of a pipeline can idle at the start of a step at no cost to anyone."""
    free_since = pl.max_horizontal("begin", "held_to").cum_max().shift().over("process")
    sent = pl.when(pl.col("op") == "send").then("start").max().over("match")
    source = pl.when(IS_MESSAGE).then(pl.when(pl.col("op") == "recv").then("peer").otherwise(-1))
    opens = (pl.col("op") == "recv") & (source != source.forward_fill().shift().over("process"))
    hidden_s = pl.min_horizontal("start", sent) - free_since
    return pl.when(opens & pl.col("match").is_not_null()).then(hidden_s.clip(0)).fill_null(0)


def _tabulate(events: pl.DataFrame, timeline: Timeline) -> tuple[pl.DataFrame, Grid]:
    """Keeps the steps that every record has in full, and in which some op can be matched."""
    ranks = events["process"].unique().sort()
    resumes = pl.col("number").diff().over("process").fill_null(pl.col("number") + 1) != 1
    if timeline.iterations is None:
        # Ranks come to a group's first op as they happen to start.
        after = pl.col("end").filter(resumes | (pl.col("number") == 0)).max().fill_null(-np.inf)
        events = events.filter(pl.col("begin") >= after).with_columns(step=pl.lit(0, pl.Int64))
        span_s = pl.col("end").max() - pl.col("begin").min()
        durations = events.group_by("step").agg(step_s=span_s)
    else:
        events = events.filter(pl.col("step") > pl.col("step").filter(resumes).max().fill_null(-1))
        durations = timeline.iterations.durations

    cells = (
        events.group_by("step", "process")
        .agg(
            pl.col("blocked_s", "blame_s").sum(),
            pl.col("hidden_s").max(),
            matches=pl.col("match").count(),
        )
        .filter(pl.len().over("step") == len(ranks), pl.col("matches").sum().over("step") > 0)
        .sort("step", "process")
    )
    steps = cells.select(pl.col("step").unique().sort())
    steps = steps.join(durations, on="step", how="left", maintain_order="left")
    shape = (len(steps), len(ranks))
    return events, Grid(
        steps=steps["step"].to_numpy(),
        ranks=ranks.to_numpy(),
        step_s=steps["step_s"].to_numpy(),
        blocked_s=cells["blocked_s"].to_numpy().reshape(shape),
        hidden_s=cells["hidden_s"].to_numpy().reshape(shape),
        blame_s=cells["blame_s"].to_numpy().reshape(shape) / max(len(ranks) - 1, 1),
    )


def _median_of_others(values: Floats) -> Floats:
    """Per row; the upper one, so that it holds when half the ranks are slow."""
    middle = (values.shape[1] - 1) // 2
    ordered = np.sort(values, axis=1)
    lower, upper = ordered[:, [middle]], ordered[:, [middle + 1]]
    return np.where(values <= lower, upper, lower)


def _slow_cells(excess_s: Floats, blame_s: Floats, step_s: Floats) -> tuple[Flags, Flags]:
    """Where a rank stands out within one step, and where it is part of a steady lag."""
    typical_step_s = np.median(step_s)
    lag_s = np.median(excess_s, axis=0)
    noise_s = 1.48 * np.median(np.abs(excess_s - lag_s))
    least_s = max(_SPELL_SHARE * typical_step_s, _SPELL_S, min(6 * noise_s, typical_step_s / 4))
    spells = (excess_s >= least_s) & (blame_s >= least_s / 2)

    least_s = max(_STEADY_SHARE * typical_step_s, _STEADY_S, 5 * noise_s / np.sqrt(len(step_s)))
    lagging = (lag_s >= least_s) & (blame_s.mean(axis=0) >= least_s / 4)
    return spells, lagging & (excess_s >= lag_s / 2) & (len(step_s) >= _SPELL_STEPS)


def _describe(
    events: pl.DataFrame,
    grid: Grid,
    excess_s: Floats,
    slow: Flags,
    column: int,
    *,
    has_steps: bool,
) -> Straggler:
    whole, blame_s = grid.step_s > 0, grid.blame_s[:, column]
    # Blame can land a step before or after the delay.
    near = whole & (slow | np.roll(slow, 1) | np.roll(slow, -1))
    delay_s = min(excess_s[slow].sum(), _BLAME_LEEWAY * blame_s[near].sum())
    blocked_s = grid.blocked_s[slow].sum(axis=0)
    gain_s = np.clip(np.delete(blocked_s, column).min() - blocked_s[column], 0, delay_s)

    # The first step and the last ops count too, but for no more than the rank's usual delay.
    usual_s = delay_s / slow.sum()
    edges = ~whole & (blame_s >= usual_s / 2) & (slow.sum() >= whole.sum() / 2)
    delay_s += np.minimum(blame_s[edges], usual_s).sum()
    steps = grid.steps[slow | edges].tolist()

    rank = int(grid.ranks[column])
    own = events.filter(pl.col("process") == rank, pl.col("step").is_in(grid.steps[near].tolist()))
    lines = own.group_by("site", "op", "group").agg(pl.col("blame_s").sum())
    site, op, group, _ = lines.sort("blame_s", "op", "site").row(-1)
    waiters = events.filter(pl.col("late").is_in(own["index"].implode()))
    estimated_s = (pl.col("exposed_s") * (2 * pl.col("estimated").cast(pl.Int8) - 1)).sum()
    return Straggler(
        rank=rank,
        delay_s=float(delay_s),
        site=site,
        op=op,
        group=group,
        steps=tuple(steps) if has_steps else (),
        expected_step_s=float((grid.step_s[whole].sum() - gain_s) / whole.sum())
        if has_steps
        else None,
        estimated=waiters.select(estimated_s).item() > 0,
    )
