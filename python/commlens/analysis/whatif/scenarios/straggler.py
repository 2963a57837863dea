"""Ranks that compute for longer than their peers, in all steps or for a while."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Floats, Groups, coalesce
from commlens.analysis.whatif.contrasts import SlowVsBaseline
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.scenarios.pause import passing, pause_lengths_s
from commlens.analysis.whatif.segments import MEDIAN, over
from commlens.analysis.whatif.wording import Wording
from commlens.wording import time_text

_MOST_SETS = 4  # each costs three simulations, and a report shows no more
_FAR_SLOWER = 4  # times another rank's delay, which makes a rank a finding of its own


@dataclass(frozen=True, kw_only=True)
class Straggling(Scenario):
    """The fix gives the slow ranks the work of their peers."""

    kind = "rank"
    title = "Straggler"
    bottleneck = "a straggler"
    balances = True

    delay_s: float  # of one rank, in a step that it is late in. Without steps, in the whole run.

    def describe(self, words: Wording) -> str:
        per_step = " per step" if len(words.steps) > 1 else ""
        late = f"{words.verb('is', 'are')} {time_text(self.delay_s)} late{per_step}"
        return f"{words.who} {late} for {words.op}{words.when}"


def find(model: StepModel) -> Iterator[Scenario]:
    if not model.is_slow.any():
        return
    segments = model.segments
    slow = model.is_slow[segments.step_index, segments.rank_index]
    # A slow rank's pauses, by its own usual work, would be there without its slowness.
    own_position = Groups.of(segments.position, slow * (segments.rank_index + 1)).ids
    pause_s = pause_lengths_s(model, own_position) * model.has_steps
    paused_s = np.zeros(model.is_slow.shape)
    np.add.at(paused_s, (segments.step_index, segments.rank_index), pause_s)
    pause_s *= passing(paused_s)[segments.step_index, segments.rank_index]
    work_s, usual = model.work_s - pause_s, pause_s == 0
    healthy_s = np.where(slow, np.nan, work_s)
    peers_s = over(segments.across_peers.ids, healthy_s, MEDIAN)
    # It keeps its own ups and downs, within the range that nine in ten of its peers' have.
    own_s = over(own_position, work_s, MEDIAN).clip(1e-9)
    level_s = over(own_position, peers_s, MEDIAN)
    scaled_s = level_s + (work_s - own_s) * np.minimum(level_s / own_s, 1)
    apart_s = healthy_s - over(segments.position, healthy_s, MEDIAN)
    bounds_s = (over(segments.position, apart_s, pl.col("x").quantile(q)) for q in (0.05, 0.95))
    fixed_s = coalesce((peers_s + np.clip(scaled_s - peers_s, *bounds_s)).clip(0), work_s)
    # Medians don't add up where launches move about, as on side streams. The peers' means do.
    mean_s = coalesce(over(segments.across_peers.ids, healthy_s, pl.col("x").mean()), work_s)
    own = Groups.of(slow * (segments.rank_index + 1))
    added_s = fixed_s * (own.sum(mean_s) / own.sum(fixed_s).clip(1e-9))[own.ids] - work_s

    for cells in _slow_together(model.excess_s, model.is_slow):
        theirs, excess_s = cells[segments.step_index, segments.rank_index], model.excess_s * cells
        change, launch = model.fix_work(added_s * theirs)
        steps, ranks = (np.flatnonzero(cells.any(axis=axis)) for axis in (1, 0))
        baseline = ~slow & usual & np.isin(segments.step_index, steps)
        yield Straggling(
            change=change,
            step_indices=steps,
            launch=launch,
            rank_indices=ranks,
            excess_s=excess_s,
            contrast=SlowVsBaseline(theirs & usual, baseline),
            delay_s=excess_s.sum() / (cells.sum() if model.has_steps else len(ranks)),
        )


def _slow_together(excess_s: Floats, slow: Flags) -> list[Flags]:
    """Splits the slow ranks into sets that are slow in much the same steps, by about as much.

    Fixing one rank of such a set would gain little, so the set is one scenario.
    """
    sets: list[Flags] = []
    left, totals_s = slow.any(axis=0), (excess_s * slow).sum(axis=0)
    while left.any():
        worst = int(np.where(left, totals_s, -np.inf).argmax())
        steps = slow[:, [worst]]
        together = left & (2 * (slow & steps).sum(axis=0) >= (slow | steps).sum(axis=0))
        together &= (totals_s >= totals_s[worst] / _FAR_SLOWER) | (np.arange(left.size) == worst)
        together = left if len(sets) == _MOST_SETS - 1 else together
        sets.append(slow & together)
        left = left & ~together
    return sets
