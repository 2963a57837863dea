"""Decides which ranks really held the job up.

Blame alone would name somebody in every job: one rank is always last, and a pipeline always has
bubbles. But all ranks share the step's time, so a rank that is really slow is also blocked less
than the others are. A rank is named when both signs agree, and the second gives its delay.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlens.analysis.arrays import Flags, Floats, Groups, Integers
from commlens.analysis.model.step_stats import RankStepStats
from commlens.analysis.timeline.calls import LINE
from commlens.analysis.windows.analysis import WindowedAnalysis

# In a pipeline, part of the blame is lost among the bubbles on its way back.
_BLAME_LEEWAY = 2
# A rank that gets the lost blame too has this share of the rest, and this many times the mean.
_HEIR_SHARE, _HEIR_TIMES = 0.2, 3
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

    steps: Integers
    ranks: Integers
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


def find_stragglers(
    analysis: WindowedAnalysis, cells: RankStepStats, first_step: int = 0
) -> Verdict:
    grid = _tabulate(analysis, cells, first_step)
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

    has_steps = analysis.iterations is not None
    columns = np.flatnonzero(named).tolist()
    slots = analysis.arrays.ranks.searchsorted(grid.ranks[columns])
    rows = cells.rows[np.isin(cells.rows["slot"], slots)]
    rows = rows[np.argsort(rows["slot"], kind="stable")]
    stragglers = [
        _describe(analysis, own, grid, slow[:, column], column)
        for column, own in zip(
            columns, np.split(rows, rows["slot"].searchsorted(slots[1:])), strict=False
        )
    ]
    slow_s = np.where(slow, delays_s, 0)
    held_up = (slow_s.max(axis=1) > 0) & has_steps
    slow_steps = [
        SlowStep(int(step), int(grid.ranks[row.argmax()]), float(row.max()))
        for step, row in zip(grid.steps[held_up], slow_s[held_up], strict=True)
    ]
    stragglers.sort(key=lambda straggler: -straggler.delay_s)
    return Verdict(grid, tuple(stragglers), tuple(slow_steps), int(whole.sum()))


def _tabulate(analysis: WindowedAnalysis, cells: RankStepStats, first_step: int) -> Grid:
    """Keeps the steps that every record has in full, and in which some op can be matched."""
    rows, iterations = cells.rows, analysis.iterations
    wanted = rows["step"] >= first_step
    rows = rows if wanted.all() else rows[wanted]
    steps, slots = Groups.of(rows["step"]), Groups.of(rows["slot"])
    present = np.bincount(steps.ids[Groups.of(steps.ids, slots.ids).firsts], minlength=steps.count)
    numbers = rows["step"][steps.firsts]
    kept = (present == slots.count) & (steps.sum(rows["matched"]) > 0)
    if cells.broken_step is not None:
        kept &= numbers > cells.broken_step
    numbers = numbers[kept]

    # The other steps go to a row of their own.
    cell = np.where(kept, np.cumsum(kept) - 1, len(numbers))[steps.ids] * slots.count + slots.ids

    def table(function: np.ufunc, name: str) -> Floats:
        values = np.zeros((len(numbers) + 1, slots.count))
        function.at(values.ravel(), cell, rows[name].astype(np.float64))
        return values[:-1]

    step_s = np.full(len(numbers), cells.ended_s - cells.began_s)
    if iterations is not None:
        at = iterations.steps.searchsorted(numbers)
        timed = np.append(iterations.steps, -1)[at] == numbers
        step_s = np.where(timed, np.append(iterations.lengths_s, 0)[at], np.nan)
    blame_s = table(np.add, "blame_s")
    blame_s *= _for_lost_blame(blame_s[step_s > 0], table(np.add, "exposed_s")[step_s > 0].sum())
    return Grid(
        steps=numbers,
        ranks=analysis.arrays.ranks[rows["slot"][slots.firsts]],
        step_s=step_s,
        blocked_s=table(np.add, "blocked_s"),
        hidden_s=table(np.maximum, "hidden_s"),
        blame_s=blame_s / max(slots.count - 1, 1),
    )


def _for_lost_blame(blame_s: Floats, exposed_s: float) -> Floats:
    """A factor by rank. In a deep pipeline, blame goes round and round, a step earlier each time.

    Most of it then leaves the run, or the window, before a rank has kept it. In an endless run it
    would be kept in the same shares as the rest; but a share only tells if it stands out.
    """
    kept_s = blame_s.sum(axis=0)
    least_s = max(_HEIR_SHARE, _HEIR_TIMES / max(len(kept_s), 1)) * kept_s.sum()
    return np.where(kept_s > least_s, max(exposed_s / max(kept_s.sum(), 1e-9), 1), 1)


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
    analysis: WindowedAnalysis, own: NDArray[Any], grid: Grid, slow: Flags, column: int
) -> Straggler:
    has_steps, excess_s = analysis.iterations is not None, grid.excess_s[:, column]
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

    own = own[np.isin(own["step"], grid.steps[near])]
    lines = Groups.of(analysis.arrays.calls.line[own["call"]])
    call = own["call"][lines.firsts[lines.sum(own["blame_s"]).argmax()]]
    site, op, group = analysis.tables.calls.select(LINE).row(int(call))
    return Straggler(
        rank=int(grid.ranks[column]),
        delay_s=float(delay_s),
        site=site,
        op=op,
        group=group,
        steps=tuple(steps) if has_steps else (),
        expected_step_s=float((grid.step_s[whole].sum() - gain_s) / whole.sum())
        if has_steps
        else None,
        estimated=bool(own["estimated_s"].sum() > 0),
    )
