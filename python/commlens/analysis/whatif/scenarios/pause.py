"""Now and then one segment of a rank's compute takes far longer than it usually does."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Floats, Groups, Integers, in_runs
from commlens.analysis.chance import LEAST_STEPS, TIME_SLICE_S
from commlens.analysis.whatif.contrasts import SlowVsBaseline
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.segments import LOWER_MEDIAN, MEDIAN, over
from commlens.analysis.whatif.significance import HICCUP_S, MIN_GAIN, MIN_GAIN_S
from commlens.analysis.whatif.wording import Wording
from commlens.wording import time_text

# These say what a pause is, as opposed to work that varies, which is an imbalance.
_SIGMAS = 5  # normal jitter goes this far in one segment of three million
_SPREAD = 1.4826  # a normal distribution's standard deviation, over its median absolute deviation
_LEAST_JITTER = 0.02  # in place of a smaller one, by which any wobble would be many sigmas
_LONG = 0.25  # of a step. A shorter pause must double its segment.
_STANDSTILL = 20  # times its segment's usual length, which no long batch comes near


@dataclass(frozen=True, kw_only=True)
class Pauses(Scenario):
    """The fix gives the paused segments their usual length."""

    kind = "pause"
    title = "Pauses"
    bottleneck = "pauses"
    balances = True

    length_s: float  # the median
    hiccup_share: float  # of the time lost, that a healthy host could have lost too

    def healthy_gain_s(self, gain_s: float, step_s: float) -> float:
        return gain_s * self.hiccup_share

    def describe(self, words: Wording) -> str:
        who = (
            f"{words.who} {words.verb('stalls', 'stall')}" if words.ranks else "ranks stall in turn"
        )
        return f"{who} for {time_text(self.length_s)} before {words.op}{words.when}"


@dataclass(frozen=True, kw_only=True)
class SharedPauses(Pauses):
    """All ranks pause in the same steps, so none waits for another."""

    kind = "overhead"
    title = "Pauses on all ranks"
    balances = False

    def name_bottleneck(self, words: Wording) -> str:
        what = {"compile": "recompiling", "worker_start": "starting the DataLoader's workers"}
        return (what | {"data": "data loading"}).get(words.cause or "", self.bottleneck)

    def describe(self, words: Wording) -> str:
        what = {"compile": "recompiles", "worker_start": "waits for each epoch's first batch"}
        does = what.get(words.cause or "", "stalls")
        return f"every rank {does} for {time_text(self.length_s)}{words.when}"


def find(model: StepModel) -> Iterator[Scenario]:
    segments = model.segments
    if not model.has_steps or not (pause_s := pause_lengths_s(model, segments.position)).any():
        return
    paused_s = _by_step_and_rank(model, pause_s)
    regulars = _always_the_same_ranks(paused_s)
    for ranks, named in ((regulars, regulars), (~regulars, regulars & False)):
        excess_s = paused_s * ranks
        if not len(steps := np.flatnonzero(excess_s.any(axis=1))):
            continue
        paused = (pause_s > 0) & (excess_s[segments.step_index, segments.rank_index] > 0)
        change, launch = model.fix_work(-pause_s * paused)
        baseline = np.isin(segments.rank_index, segments.rank_index[paused]) & (pause_s == 0)
        # A checkpoint may have an op of its own, before which its ranks always pause.
        baseline |= (pause_s == 0) & ~np.isin(segments.position, segments.position[baseline])
        lost_s = np.sort(excess_s[steps].max(axis=1))
        yield (SharedPauses if named.all() else Pauses)(
            change=change,
            step_indices=steps,
            launch=launch,
            rank_indices=np.flatnonzero(named & ~named.all()),
            excess_s=None if named.all() else excess_s,
            contrast=SlowVsBaseline(paused, baseline),
            length_s=float(np.median(excess_s[excess_s > 0])),
            hiccup_share=lost_s[lost_s < HICCUP_S][-2:].sum() / lost_s.sum(),
        )


def passing(paused_s: Floats) -> Flags:
    """By step and rank. Pauses in step after step are rather a job that has become slower."""
    return ~in_runs(paused_s > 0, LEAST_STEPS)


def _by_step_and_rank(model: StepModel, pause_s: Floats) -> Floats:
    segments, work_s = model.segments, model.table.work_s
    paused_s = np.zeros(work_s.shape)
    np.add.at(paused_s, (segments.step_index, segments.rank_index), pause_s)
    # In the steps that are not simulated, such a pause shows in the rank's whole work.
    if len(unsampled := np.setdiff1d(model.every_step, segments.step_index)):
        longer_s = (work_s - np.median(work_s, axis=0))[unsampled]
        jitter_s = _SPREAD * np.median(np.abs(longer_s))
        least_s = max(np.median(paused_s[paused_s > 0]) / 2, _SIGMAS * jitter_s)
        paused_s[unsampled] = longer_s * ((longer_s >= least_s) & ~model.is_slow[unsampled])
    return paused_s * passing(paused_s)


def _always_the_same_ranks(paused_s: Floats) -> Flags:
    """The ranks that pause most, if they do so in the same steps and lose most of the time."""
    totals_s = paused_s.sum(axis=0)
    most = (totals_s >= totals_s.max() / 2) & (totals_s > 0)
    hit = paused_s[:, most] > 0
    # Two ranks that take turns have half of these cells, and one stray pause must not count.
    at_once = hit.sum() >= 0.8 * hit.any(axis=1).sum() * most.sum()
    return np.asarray(most & (at_once and totals_s[most].sum() >= 2 * totals_s[~most].sum()))


def pause_lengths_s(model: StepModel, position: Integers) -> Floats:
    """By segment, how much longer it is than usual at its position, if it holds a pause."""
    segments, work_s = model.segments, model.work_s
    usual_s = over(position, work_s, LOWER_MEDIAN)
    ratio = np.log((work_s + MIN_GAIN_S) / (usual_s + MIN_GAIN_S))
    # A step with other ops in it, such as an evaluation's, may well take all ranks longer.
    unusual = model.table.signature != model.peers.signature
    if (unusual := unusual[segments.step_index, segments.rank_index]).any():
        peers_s = over(segments.across_peers.ids, work_s, LOWER_MEDIAN)
        usual_s = np.where(unusual, np.maximum(usual_s, peers_s), usual_s)
    pause_s = work_s - usual_s
    least_s = usual_s.clip(MIN_GAIN * model.step_s, _LONG * model.step_s)
    # A scheduler that runs another process for a slice, and then a third, is no pause.
    if not (long := pause_s >= np.maximum(least_s, 2 * TIME_SLICE_S)).any():
        return np.zeros(len(work_s))

    # A long batch lengthens all of a step's segments, and a pause only one.
    cells = Groups.of(segments.step_index, segments.rank_index).ids
    large = np.where(usual_s >= MIN_GAIN_S, ratio, np.nan)
    batch = over(cells, large, pl.when(pl.col("x").count() > 2).then(MEDIAN).otherwise(0))
    sigmas = np.maximum(*(_in_sigmas(position, each) for each in (ratio, ratio - batch)))
    # The ratios of a segment that is usually next to nothing are all jitter.
    standstill = pause_s >= np.maximum(_STANDSTILL * usual_s, model.step_s / 2)
    found = long & ((sigmas >= _SIGMAS) | standstill)
    # The long tail of work that varies has more segments just below it, and pauses have not.
    below = long & ~found & (sigmas >= _SIGMAS * 2 / 3)
    return np.where(found & (below.sum() < found.sum()), pause_s, 0)


def _in_sigmas(position: Integers, values: Floats) -> Floats:
    deviation = values - over(position, values, LOWER_MEDIAN)
    jitter = _SPREAD * over(position, np.abs(deviation), LOWER_MEDIAN)
    return deviation / np.maximum(jitter, _LEAST_JITTER)
