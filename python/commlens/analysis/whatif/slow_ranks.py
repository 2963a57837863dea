"""Finds the ranks that work longer than like ranks, in all steps or for a while."""

import numpy as np

from commlens.analysis.arrays import Flags, Floats, in_runs
from commlens.analysis.whatif.roles import Roles
from commlens.analysis.whatif.step_stats import WorkTable
from commlens.analysis.whatif.suspects import SPREAD

_LEAST_SHARE, _LEAST_S = 0.04, 0.001  # of a step; like GPUs differ by two or three percent
_SPELL_S = 0.01  # above what a busy scheduler causes
_SPELL_STEPS = 3
_MOST_STEPS = 0.62  # in which a rank must be slow to be so throughout; every other one is a pause
_ONCE_SHARE, _ONCE_S = 0.1, 0.25  # of a run that is too short to show its jitter
_FALSE_ALARMS = 0.002  # per job, were its jitter normal
_MEDIAN_ERROR = 1.25  # of a median, over that of a mean
_MAX_SETS, _FAR_SLOWER = 4, 4


def find_excess(table: WorkTable, roles: Roles, *, has_steps: bool) -> tuple[Floats, Flags]:
    """By step and rank: the work beyond that of like ranks, and where that makes a rank slow."""
    excess_s, slow = np.zeros(table.work_s.shape), np.zeros(table.work_s.shape, np.bool_)
    for members in (each for each in roles.members if len(each) > 1):
        find = _in_steps if has_steps and len(table.steps) >= _SPELL_STEPS else _in_all
        excess_s[:, members], slow[:, members] = find(table.work_s[:, members], table.step_s)
    return excess_s, slow


def slow_together(excess_s: Floats, slow: Flags) -> list[Flags]:
    """Splits the slow ranks into sets that are slow in much the same steps, by about as much."""
    sets: list[Flags] = []
    left, totals_s = slow.any(axis=0), (excess_s * slow).sum(axis=0)
    while left.any():
        worst = int(np.where(left, totals_s, -np.inf).argmax())
        steps = slow[:, [worst]]
        together = left & (2 * (slow & steps).sum(axis=0) >= (slow | steps).sum(axis=0))
        together &= (totals_s >= totals_s[worst] / _FAR_SLOWER) | (np.arange(left.size) == worst)
        together = left if len(sets) == _MAX_SETS - 1 else together
        sets.append(slow & together)
        left = left & ~together
    return sets


def _quick(levels_s: Floats) -> float:
    """The lower quartile, so that it holds when most ranks are slow."""
    return float(np.quantile(levels_s, 0.25, method="lower"))


def _beyond(work_s: Floats, slow: Flags) -> Floats:
    return np.asarray(work_s - np.quantile(work_s[:, ~slow], 0.5, 1, method="lower")[:, None])


def _in_all(work_s: Floats, step_s: Floats) -> tuple[Floats, Flags]:
    totals_s = work_s.sum(axis=0)
    slow = totals_s - _quick(totals_s) >= max(_ONCE_SHARE * step_s.sum(), _ONCE_S)
    if len(work_s) > 1:
        # Or in each step, by far more than the ranks differ from step to step.
        each_s = work_s - np.quantile(work_s, 0.25, 1, method="lower")[:, None]
        least_s = max(
            _ONCE_SHARE * step_s.mean(), _SPELL_S, 4 * float(np.ptp(each_s, axis=0).mean())
        )
        slow |= each_s.min(axis=0) >= least_s
    return _beyond(work_s, slow), np.broadcast_to(slow, work_s.shape)


def _in_steps(work_s: Floats, step_s: Floats) -> tuple[Floats, Flags]:
    steps, ranks = work_s.shape
    least_s = max(_LEAST_SHARE * float(np.median(step_s)), _LEAST_S)
    centre_s = work_s.mean(axis=1) if ranks < 4 else np.quantile(work_s, 0.5, 1, method="lower")
    own_s = work_s - centre_s[:, None]
    levels_s = np.quantile(own_s, 1 - _MOST_STEPS, axis=0)
    # From a step to the next or the next but one, so that no spell or pause is taken for jitter.
    moves_s = min(float(np.median(np.abs(own_s[lag:] - own_s[:-lag]))) for lag in (1, 2))
    jitter_s = SPREAD * moves_s * np.sqrt(ranks / (ranks - 1) / 2)

    def noise_s(count: int, tries: float) -> float:
        """What chance adds to a median of `count` steps, at most, against a quick rank's."""
        sigmas = np.sqrt(2 * np.log(tries / _FALSE_ALARMS)) + 0.7
        return float(sigmas * _MEDIAN_ERROR * jitter_s / np.sqrt(count))

    levels_s -= _quick(levels_s)
    steady = levels_s >= max(least_s, noise_s(steps, ranks))
    if steady.any():
        # The ranks of a slow host are about equally slow, and chance may hide some of them.
        peers_s = (np.median(levels_s[steady]) + np.median(levels_s[~steady])) / 2
        steady |= levels_s >= max(peers_s, least_s / 2, noise_s(steps, ranks) / 2)
    excess_s = _beyond(work_s, steady)

    seen = _in_spells(excess_s, max(least_s, _SPELL_S, 4 * jitter_s))
    typical_s, length = np.median(excess_s[:, ~steady]), 8
    while 2 * length <= steps:
        whole = steps // length * length
        blocks_s = excess_s[-whole:].reshape(-1, length, ranks)
        medians_s = np.quantile(blocks_s, 0.5, axis=1, method="lower") - typical_s
        high = medians_s >= max(least_s, _SPELL_S, noise_s(length, medians_s.size * steps))
        seen[-whole:] |= high.repeat(length, axis=0)
        length *= 4
    for rank in np.flatnonzero(steady):
        # A spell can lift a rank's level though it is no slower than the others outside that.
        in_spell = seen[:, rank]
        if (
            not 0 < in_spell.mean() < _MOST_STEPS
            or np.median(excess_s[~in_spell, rank]) >= least_s / 2
        ):
            seen[:, rank] = True
    slow = np.zeros_like(seen)
    for rank in np.flatnonzero(seen.any(axis=0)):
        slow[:, rank] = _slow_steps(excess_s[:, rank], seen[:, rank], jitter_s)
    return excess_s, slow


def _in_spells(excess_s: Floats, least_s: float) -> Flags:
    """More steps in a row than the job's pauses would hit by chance."""
    high = excess_s >= least_s
    alone = min((high & ~in_runs(high, _SPELL_STEPS)).mean(), 0.5)
    by_chance = np.log(_FALSE_ALARMS / high.size) / np.log(alone) if alone else 0
    return in_runs(high, max(_SPELL_STEPS, int(np.ceil(by_chance))))


def _slow_steps(excess_s: Floats, seen: Flags, jitter_s: float) -> Flags:
    """Where a rank is nearer to its delay than to none, over as many steps as that takes."""
    delay_s = float(np.median(excess_s[seen]))
    reach = min(int((6 * jitter_s / max(delay_s, 1e-9)) ** 2), len(excess_s)) // 2
    counts = np.append(0, np.cumsum(excess_s >= delay_s / 2))
    place = np.arange(len(excess_s))
    low, high = (place - reach).clip(0), (place + reach + 1).clip(max=len(place))
    slow = 2 * (counts[high] - counts[low]) >= high - low
    run = np.cumsum(np.diff(slow, prepend=False))
    slow &= np.isin(run, run[slow & seen])
    if seen.all() and slow.mean() > 0.75:
        # A few steps in which the others were as slow make no gap.
        slow |= ~in_runs(~slow[:, None], max(_SPELL_STEPS, 2 * reach))[:, 0]
        inside = np.maximum.accumulate(slow) & np.maximum.accumulate(slow[::-1])[::-1]
        slow |= inside & ~in_runs(~slow[:, None], len(slow) // 7 + 1)[:, 0]
    return np.asarray(slow)
