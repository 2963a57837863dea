"""What one rank's steps hold beside the usual: skipped steps, and what ran between two steps."""

from functools import cached_property

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Floats, Groups, Integers, hashed, in_runs, mode
from commlens.analysis.chance import TIME_SLICE_S
from commlens.analysis.steps.rank_ops import RankOps
from commlens.tables.ranges import FORWARD, LOADER

# Time between steps is a fifth of a step if only a late start shows it, which jitter doesn't reach,
# and a twentieth if other ops do.
_UNUSUAL_GAP, _LEAST_BETWEEN = 0.2, 0.05
# Steps. DDP rebuilds its buckets in the second, or with a static graph the third.
_MOST_SETTLING = 3
_SIX_SIGMAS = 9  # in median absolute deviations


class StepContents:
    """Compares the ops and ranges of one rank's steps with those of its usual step.

    It takes the ends of consecutive steps, and knows a step by its place among those.
    """

    def __init__(self, ops: RankOps, ends_ns: Integers, ranges: pl.DataFrame) -> None:
        self._ops, self._ends_ns, self._ranges = ops, ends_ns, ranges
        launch_ns = np.maximum.accumulate(ops.launch_ns)
        self._bounds = np.append(0, launch_ns.searchsorted(ends_ns, "right"))
        self._usual_ns = float(np.median(np.diff(ends_ns))) if len(ends_ns) > 1 else 0.0

    @cached_property
    def _is_usual(self) -> Flags:
        """From the second step on, whether it runs the ops that most do."""
        sums = np.append(0, np.cumsum(hashed(self._ops.kind)))
        alike = Groups.of(np.diff(self._bounds)[1:], np.diff(sums[self._bounds])[1:])
        return np.asarray(alike.ids == (alike.sizes.argmax() if alike.count else 0))

    @property
    def _usual(self) -> slice:
        """The ops of such a step."""
        return self._rows(1 + int(self._is_usual.argmax())) if self._is_usual.any() else slice(0, 0)

    @property
    def settled(self) -> int:
        """How many of the first steps still set something up, as DDP does its buckets."""
        unusual = int(np.append(self._is_usual, True).argmax())
        few = unusual <= min(_MOST_SETTLING, len(self._is_usual) // 4)
        return unusual + 1 if unusual and few and self._is_usual.mean() > 0.5 else 0

    def _rows(self, step: int) -> slice:
        return slice(*self._bounds[step : step + 2].tolist())

    def _fuller(self) -> list[int]:
        usual = self._usual.stop - self._usual.start
        return np.flatnonzero(np.diff(self._bounds) > usual).tolist() if usual else []

    def skipped_ends_ns(self) -> Integers:
        """A GradScaler skips the optimizer on an overflow, so two steps look like one.

        Such a step reduces its gradients twice, a usual step apart. Several of them in a row are
        rather a batch that has grown.
        """
        cuts = {step: cuts for step in self._fuller() if len(cuts := self._cuts_ns(step))}
        split = np.isin(np.arange(len(self._ends_ns)), list(cuts))
        grown = in_runs(split[:, None], 3)[:, 0]
        kept = [each for step, each in cuts.items() if not grown[step]]
        return np.concatenate([np.zeros(0, np.int64), *kept])

    def _cuts_ns(self, step: int) -> Integers:
        ops, rows, none = self._ops, self._rows(step), np.zeros(0, np.int64)
        usual = ops.kind[self._usual][ops.trains[self._usual]]
        if not len(usual):
            return none
        kinds, counts = np.unique(usual, return_counts=True)
        found = np.bincount(ops.kind[rows], minlength=kinds[-1] + 1)[kinds]
        # DDP has one bucket in its first step.
        rounded_up = step == 0 and ops.whole and ops.is_bucket[self._usual].any()
        steps = int((-(-found // counts) if rounded_up else found // counts).min())
        if steps < 2:
            return none
        lasts = rows.start + np.flatnonzero(ops.kind[rows] == usual[-1])
        lasts = lasts[:: -int(counts[kinds == usual[-1]][0])][:steps][::-1]
        rounds_ns = np.diff(ops.launch_ns[lasts])[step == 0 :]
        if ((rounds_ns < self._usual_ns / 2) | (rounds_ns > 2 * self._usual_ns)).any():
            return none
        # On a GPU an op can end long after the host has launched the next.
        cuts_ns = np.minimum(ops.end_ns[lasts[:-1]], ops.launch_ns[lasts[:-1] + 1] - 1)
        return cuts_ns if step == 0 or cuts_ns[0] > self._ends_ns[step - 1] else none

    def between_s(self, *, by_optimizer: bool) -> Floats:
        """How much of each step's time, from the last one's end, passed before it began."""
        between_ns = self._late_starts_ns(by_optimizer=by_optimizer)
        usual = self._ops.kind[self._usual]
        # DDP rebuilds its buckets in its second step, with broadcasts that are part of that step.
        for step in (step for step in self._fuller() if step > self._ops.whole):
            rows = self._rows(step)
            kinds = self._ops.kind[rows]
            # ZeRO gathers its parameters after the optimizer, and so before an evaluation.
            tail = _common_length(kinds[::-1], usual[::-1])
            head = len(usual) - tail
            if head < tail + (tail > 0) and _common_length(kinds, usual) >= head:
                from_ns = self._ops.end_ns[rows][head - 1] if head else self._ends_ns[step - 1]
                until_ns = min(self._ops.end_ns[rows][-tail - 1], self._ends_ns[step])
                between_ns[step] = max(between_ns[step], until_ns - from_ns)
        return np.where(
            between_ns >= max(_LEAST_BETWEEN * self._usual_ns, TIME_SLICE_S * 1e9),
            between_ns / 1e9,
            0,
        )

    def _late_starts_ns(self, *, by_optimizer: bool) -> Floats:
        """A step begins with its own batches and forward passes, which are the last before it ends.

        The job's own marks may come after an evaluation, so they need the usual count of those.
        """
        starts_ns = np.full(len(self._ends_ns), np.nan)
        for own_ns, bounds in self._passes:
            counts, usual = np.diff(bounds), mode(np.diff(bounds))
            told = (counts >= usual) if by_optimizer else (counts == usual)
            firsts_ns = own_ns[(bounds[1:] - usual).clip(0)] - np.roll(self._ends_ns, 1)
            starts_ns = np.fmin(starts_ns, np.where(told, firsts_ns, np.nan))
        starts_ns[:1] = np.nan
        if np.isnan(starts_ns).all():
            return np.zeros(len(starts_ns))
        late_ns = starts_ns - np.nanmedian(starts_ns)
        least_ns = max(
            _UNUSUAL_GAP * self._usual_ns, _SIX_SIGMAS * float(np.nanmedian(np.abs(late_ns)))
        )
        return np.where(late_ns > least_ns, late_ns, 0)

    @property
    def microbatches(self) -> int | None:
        """The batches that a usual step loads, or else its forward passes."""
        return next((mode(np.diff(bounds)) for _, bounds in self._passes), None)

    @cached_property
    def _passes(self) -> list[tuple[Integers, Integers]]:
        """For each kind of range that most steps have: their starts, and each step's first."""
        found = []
        for prefix in (LOADER, *FORWARD) if len(self._ends_ns) > 1 else ():
            own = self._ranges.filter(pl.col("name").str.starts_with(prefix))
            starts_ns = own["start_ns"].sort().to_numpy()
            bounds = np.append(0, starts_ns.searchsorted(self._ends_ns))
            if mode(np.diff(bounds)):
                found.append((starts_ns, bounds))
        return found


def _common_length(kinds: Integers, usual: Integers) -> int:
    return int(np.append(kinds[: len(usual)] != usual, True).argmax())
