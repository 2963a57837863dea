"""The four ways in which work holds a job up. Each is looked for with those before it mended."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Floats, Groups, Integers, in_runs
from commlens.analysis.whatif.contrasts import Contrast
from commlens.analysis.whatif.roles import Roles
from commlens.analysis.whatif.slow_ranks import find_excess, slow_together
from commlens.analysis.whatif.step_stats import WorkTable
from commlens.analysis.whatif.stretches import LOWER_MEDIAN, MEDIAN, Stretches, over
from commlens.analysis.whatif.suspects import SPREAD, Suspect

# The least share of a step that mending each kind must gain.
# docs/reference/report.md gives the reasons.
_RANK_GAIN, _STAGE_GAIN, _IMBALANCE_GAIN = 0.02, 0.04, 0.06
_PAUSE_GAIN, _RARE_PAUSE_GAIN = 0.04, 0.1
_LONG_PAUSE, _SHORT_PAUSE = 0.25, 0.1  # of a step; a short one must also double its stretch
_LEAST_PAUSE_S, _LEAST_RARE_PAUSE_S, _PAUSE_SIGMAS, _OFTEN = 0.02, 0.25, 5, 3
_PLAIN_PAUSE = 20  # times the usual length, which the long end of no batch is
_LARGE_STRETCH, _LEAST_JITTER = 0.01, 0.02
_HEAVIER = 1.1
_UNEVEN, _LEAST_UNEVEN_S = 0.08, 0.004  # like work's mean deviation; jitter of 5% gives 0.04


class HeavyStage(NamedTuple):
    ratio: float  # of its work to the others'
    stages: tuple[int, ...]  # empty unless the roles are a pipeline's stages
    last_stage: int


class UnevenWork:
    def __init__(
        self, table: WorkTable, roles: Roles, stretches: Stretches, *, has_steps: bool
    ) -> None:
        self._table, self._roles, self._stretches = table, roles, stretches
        self._has_steps = has_steps
        self._work_s = stretches.work_s
        self._step_s = float(np.median(table.step_s))
        self._every_step = np.arange(len(table.steps))
        self.excess_s, self._slow = find_excess(table, roles, has_steps=has_steps)

    def suspects(self, *, all_ranks: bool) -> Iterator[Suspect]:
        """Roles can only be compared with `all_ranks` on record."""
        yield from self._ranks()
        if self._has_steps:
            yield from self._pauses()
            yield from self._stages() if all_ranks else ()
            yield from self._imbalance()

    def _mend(self, added_s: Floats) -> tuple[Floats, int]:
        """Returns what was added, and the launch before which most was taken away."""
        self._work_s = self._work_s + added_s
        places = Groups.of(self._stretches.place)
        worst = places.ids == places.sum(np.minimum(added_s, 0)).argmin()
        return added_s, int(self._stretches.late_for[np.where(worst, added_s, np.inf).argmin()])

    def _ranks(self) -> Iterator[Suspect]:
        stretches = self._stretches
        if not self._slow.any():
            return
        slow = self._slow[stretches.row, stretches.column]
        # A slow rank's pauses, by its own usual work, would be there without its slowness.
        own_place = Groups.of(stretches.place, slow * (stretches.column + 1)).ids
        pause_s = self._pause_lengths_s(own_place) * self._has_steps
        paused = np.zeros(self._slow.shape, np.bool_)
        paused[stretches.row[pause_s > 0], stretches.column[pause_s > 0]] = True
        pause_s *= ~in_runs(paused, _OFTEN)[stretches.row, stretches.column]  # as in `_pauses`
        work_s, usual = self._work_s - pause_s, pause_s == 0
        like_s = over(stretches.alike.ids, np.where(slow, np.nan, work_s), MEDIAN)
        # It keeps its own ups and downs, as far as like ranks have such.
        own_s = over(own_place, work_s, MEDIAN).clip(1e-9)
        scaled_s = work_s * over(own_place, like_s, MEDIAN) / own_s
        apart_s = np.where(slow, np.nan, work_s - like_s)
        bounds_s = (over(stretches.place, apart_s, pl.col("x").quantile(q)) for q in (0.05, 0.95))
        to_like_s = np.nan_to_num(like_s + np.clip(scaled_s - like_s, *bounds_s) - work_s)
        for cells in slow_together(self.excess_s, self._slow):
            theirs = cells[stretches.row, stretches.column]
            added_s, action = self._mend(to_like_s * theirs)
            rows, columns = (np.flatnonzero(cells.any(axis=axis)) for axis in (1, 0))
            change, excess_s = stretches.change(added_s), self.excess_s * cells
            contrast = Contrast(theirs & usual, ~slow & usual & np.isin(stretches.row, rows))
            yield Suspect(
                "rank", change, _RANK_GAIN, rows, action, columns, excess_s, None, contrast
            )

    def _pauses(self) -> Iterator[Suspect]:
        stretches, table = self._stretches, self._table
        pause_s = self._pause_lengths_s(stretches.place)
        if not pause_s.any():
            return
        paused_s = np.zeros(table.work_s.shape)
        np.add.at(paused_s, (stretches.row, stretches.column), pause_s)
        # In the steps that are not replayed, such a pause shows in the rank's whole work.
        unsampled = np.flatnonzero(~np.isin(self._every_step, stretches.row))
        longer_s = (table.work_s - np.median(table.work_s, axis=0))[unsampled]
        least_s = max(np.median(paused_s[paused_s > 0]) / 2, _PAUSE_SIGMAS * _spread(longer_s))
        paused_s[unsampled] = longer_s * ((longer_s >= least_s) & ~self._slow[unsampled])
        paused_s *= ~in_runs(paused_s > 0, _OFTEN)  # which is rather a job that has got slower

        totals_s = paused_s.sum(axis=0)
        most = (totals_s >= totals_s.max() / 2) & (totals_s > 0)
        hit = paused_s[:, most] > 0
        at_once = hit.sum() >= 0.8 * hit.any(axis=1).sum() * most.sum()
        same = most & (at_once and totals_s[most].sum() >= 2 / 3 * totals_s.sum())
        for ranks, named in ((same, same), (~same, same & False)):
            excess_s = paused_s * ranks
            rows = np.flatnonzero(excess_s.any(axis=1))
            rare = len(rows) < _OFTEN
            if len(rows) and not (rare and excess_s.max() < _LEAST_RARE_PAUSE_S):
                wanted = excess_s[stretches.row, stretches.column] > 0
                added_s, action = self._mend(-pause_s * wanted)
                least = _RARE_PAUSE_GAIN if rare else _PAUSE_GAIN
                change, columns = stretches.change(added_s), np.flatnonzero(named)
                paused = added_s < 0
                theirs = np.isin(stretches.column, stretches.column[paused])
                like = theirs & (pause_s == 0)
                # A checkpoint may have an op of its own, before which its ranks always pause.
                like |= (pause_s == 0) & ~np.isin(stretches.place, stretches.place[like])
                contrast = Contrast(paused, like)
                yield Suspect(
                    "pause", change, least, rows, action, columns, excess_s, None, contrast
                )

    def _pause_lengths_s(self, place: Integers) -> Floats:
        """By stretch, how much longer it is than usual at its place, if far beyond its jitter."""
        stretches, work_s = self._stretches, self._work_s
        usual_s = over(place, work_s, LOWER_MEDIAN)
        ratio = np.log((work_s + 0.001) / (usual_s + 0.001))
        # A step with other ops in it, an evaluation's say, may well take all ranks longer.
        unusual = (self._table.signature != self._roles.signature)[stretches.row, stretches.column]
        if unusual.any():
            others_s = over(stretches.alike.ids, work_s, LOWER_MEDIAN)
            usual_s = np.where(unusual, np.maximum(usual_s, others_s), usual_s)
        pause_s = work_s - usual_s
        share = np.where(pause_s >= usual_s, _SHORT_PAUSE, _LONG_PAUSE)
        long = pause_s >= np.maximum(share * self._step_s, _LEAST_PAUSE_S)
        if not long.any():
            return np.zeros(len(work_s))

        # A long batch lengthens all of a step's stretches, and a pause only one.
        cells = Groups.of(stretches.row, stretches.column).ids
        large = np.where(usual_s >= _LARGE_STRETCH * self._step_s, ratio, np.nan)
        batch = over(cells, large, pl.when(pl.col("x").count() >= 3).then(MEDIAN).otherwise(0))
        sigmas = np.maximum(*(_in_sigmas(place, each) for each in (ratio, ratio - batch)))
        # The ratios of a stretch that is usually next to nothing are all jitter.
        plain = pause_s >= np.maximum(_PLAIN_PAUSE * usual_s, self._step_s / 2)
        found = long & ((sigmas >= _PAUSE_SIGMAS) | plain)
        # The long end of work that varies has more just below it, and pauses have not.
        below = long & ~found & (sigmas >= _PAUSE_SIGMAS * 2 / 3)
        return np.where(found & (below.sum() < found.sum()), pause_s, 0)

    def _stages(self) -> Iterator[Suspect]:
        stretches, roles = self._stretches, self._roles
        cells = Groups.of(stretches.row, stretches.column)
        role = stretches.role[cells.firsts]
        work_s = Groups.of(role).max(over(role, cells.sum(self._work_s), MEDIAN))
        sizes = np.bincount(roles.role)
        even_s = np.average(work_s, weights=sizes)
        heavy = work_s > (even_s + work_s.max()) / 2
        if not heavy.any() or heavy.all():
            return
        others_s = np.average(work_s[~heavy], weights=sizes[~heavy])
        heavy_s = np.average(work_s[heavy], weights=sizes[heavy])
        if heavy_s < max(_HEAVIER * others_s, others_s + _LEAST_UNEVEN_S):
            return
        scale = np.divide(even_s, work_s, out=np.ones(len(work_s)), where=work_s > 0)
        added_s, action = self._mend(self._work_s * (scale[stretches.role] - 1))
        named = heavy[roles.role]
        excess_s = np.broadcast_to((work_s - others_s)[roles.role] * named, self.excess_s.shape)
        stages = np.unique(roles.stage[named])
        whole_stages = roles.stage.min() == 0 and (np.isin(roles.stage, stages) == named).all()
        detail = HeavyStage(
            heavy_s / others_s if others_s else np.inf,
            tuple(stages.tolist()) if whole_stages else (),
            int(roles.stage.max()),
        )
        change, columns = stretches.change(added_s), np.flatnonzero(named)
        contrast = Contrast(named[stretches.column], ~named[stretches.column], by_step=True)
        rows = self._every_step
        yield Suspect(
            "stage", change, _STAGE_GAIN, rows, action, columns, excess_s, detail, contrast
        )

    def _imbalance(self) -> Iterator[Suspect]:
        stretches, alike = self._stretches, self._stretches.alike
        added_s = (alike.sum(self._work_s) / alike.sizes)[alike.ids] - self._work_s
        # A few ranks lie nearer to their own mean than many do.
        apart_s = np.abs(added_s) * np.sqrt(alike.sizes / (alike.sizes - 1).clip(1))[alike.ids]
        steps = Groups.of(stretches.row)
        uneven_s = float(np.median(steps.sum(apart_s)))
        share = uneven_s / max(float(np.median(steps.sum(self._work_s))), 1e-9)
        if (
            steps.count >= _OFTEN
            and share >= _UNEVEN
            and uneven_s >= _LEAST_UNEVEN_S * len(self._table.process_indices)
        ):
            added_s, action = self._mend(added_s)
            change, rows = stretches.change(added_s), self._every_step
            contrast = Contrast(added_s < 0, added_s > 0)
            yield Suspect(
                "imbalance", change, _IMBALANCE_GAIN, rows, action, detail=share, contrast=contrast
            )


def _in_sigmas(place: Integers, values: Floats) -> Floats:
    deviation = values - over(place, values, LOWER_MEDIAN)
    return deviation / np.maximum(
        SPREAD * over(place, np.abs(deviation), LOWER_MEDIAN), _LEAST_JITTER
    )


def _spread(values: Floats) -> float:
    return SPREAD * float(np.median(np.abs(values))) if values.size else 0
