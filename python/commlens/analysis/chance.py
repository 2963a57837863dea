"""Tells a lasting difference from one that chance could have made.

Stragglers, heavy stages and slow links all rest on this one test. A difference lasts if it holds
in two steps of three. It is beyond chance if the job's own step-to-step noise, shuffled among steps
and peers, would give one as large in about one job of 500. The odds of such a shuffle are binomial,
so they are worked out and not drawn.
"""

import itertools

import numpy as np

from commlens.analysis.arrays import Flags, Floats, in_runs

FALSE_ALARMS = 0.002  # per job, so that a user who reads a report each day sees under one a year
# A profile has too few steps ever to reach those odds. Below this many they grow with the square
# of the shortfall, to one in 45 at three steps.
_SHORT_RUN = 10
LEAST_STEPS = 3  # the fewest in which something can hold in two of three
# A busy scheduler takes about this long from a process, and can do so in several steps in a row.
TIME_SLICE_S = 0.01
_ODDS = np.geomspace(1e-9, 0.5, 500)  # the probabilities that `chance_level` chooses from


def lasting(values: Floats, axis: int = 0) -> Floats:
    """The level that the values reach in two steps of three. What comes every other step is not."""
    return np.asarray(np.quantile(values, 1 / 3, axis, method="lower"))


class Noise:
    """How much some values move from step to step. They have a row for each step."""

    def __init__(self, values: Floats) -> None:
        # Differences leave a lasting shift out. Those two steps apart also leave out a rhythm.
        moves, second = (np.abs(values[lag:] - values[:-lag]) for lag in (1, 2))
        has_rhythm = len(values) > LEAST_STEPS and np.median(second) < np.median(moves) / 2
        self._moves = np.sort(second if has_rhythm else moves, axis=None)
        self._false_alarms = FALSE_ALARMS * max(_SHORT_RUN / len(values), 1) ** 2
        # Few values may well show too little noise. This is the first term of Student's t for
        # three sigmas, given that a quantile uses the values 0.4 times as well as a variance.
        independent = len(moves) * max(moves[0].size - 1, 1)
        self._margin = 1 + (3**2 + 1) / 4 / (0.4 * independent)

    def chance_level(self, steps: int, tries: float) -> float:
        """The most that chance makes `lasting` over so many steps, in the best of some tries."""
        needed = 1 - (steps - 1) // 3 / steps
        # Chernoff's bound on the odds that so many steps exceed a level which has these odds.
        surprise = needed * np.log(needed / _ODDS)
        if needed < 1:
            surprise += (1 - needed) * np.log((1 - needed) / (1 - _ODDS))
        odds = _ODDS[steps * surprise >= np.log(tries / self._false_alarms)].max(initial=_ODDS[0])
        return self._margin * float(self._moves[int((1 - 2 * odds) * len(self._moves))])

    def odds_of(self, level: float) -> float:
        """The probability that chance lifts one value by this much."""
        return float(1 - self._moves.searchsorted(level) / len(self._moves)) / 2


def find_excess(values_s: Floats, least_s: float) -> tuple[Floats, Flags]:
    """How far each value lies above those of its peers, and where that lasts and is beyond chance.

    The values have a row for each of two or more steps, and a column for each peer. A difference
    under `least_s` is never marked.
    """
    steps, peers = values_s.shape
    # Of two or three peers, the median is one of them, and would have no noise.
    centre_s = values_s.mean(axis=1) if peers < 4 else np.median(values_s, axis=1)
    own_s = values_s - centre_s[:, None]
    # Each peer is part of the centre, so it lies nearer to that than to the others.
    noise, medians_s = Noise(own_s * np.sqrt(peers / (peers - 1))), np.median(own_s, axis=0)
    quick_s = np.quantile(medians_s, 0.25, method="lower")  # which holds when most peers are slow
    always = lasting(own_s) - quick_s >= max(least_s, noise.chance_level(steps, peers))
    if always.any():
        # The ranks of a slow host are about equally slow, and chance may hide some of them.
        always |= medians_s >= (np.median(medians_s[always]) + np.median(medians_s[~always])) / 2
    excess_s = above_peers(values_s, always)

    seen = _transient(excess_s, noise, max(least_s, TIME_SLICE_S))
    for peer in np.flatnonzero(always):
        # A transient slowdown can lift a peer's level, though it is no slower outside that.
        rest_s = excess_s[~seen[:, peer], peer]
        seen[:, peer] |= not len(rest_s) or np.median(rest_s) >= least_s / 2
    slow = np.zeros_like(seen)
    for peer in np.flatnonzero(seen.any(axis=0)):
        slow[:, peer] = _slow_steps(excess_s[:, peer], seen[:, peer], noise)
    return excess_s, slow


def above_peers(values_s: Floats, slow: Flags) -> Floats:
    """Each value less its step's median among the peers that are not `slow`."""
    return np.asarray(values_s - np.quantile(values_s[:, ~slow], 0.5, 1, method="lower")[:, None])


def _transient(excess_s: Floats, noise: Noise, least_s: float) -> Flags:
    """The steps in which an excess lasts, looked for in windows of each length."""
    steps, tries = len(excess_s), excess_s.size
    seen = in_runs(excess_s >= max(least_s, noise.chance_level(LEAST_STEPS, tries)), LEAST_STEPS)
    length = 2 * LEAST_STEPS
    while length < steps:
        covered = steps // length * length
        levels_s = lasting(excess_s[-covered:].reshape(-1, length, excess_s.shape[1]), axis=1)
        high = levels_s >= max(least_s, noise.chance_level(length, tries))
        seen[-covered:] |= high.repeat(length, axis=0)
        length *= 2
    return seen


def _slow_steps(excess_s: Floats, seen: Flags, noise: Noise) -> Flags:
    """Where one peer's slowdown begins and ends, given some steps in which it was `seen`.

    Each step votes for the state that it is nearer to. A change of state costs half of the lead
    that noise could build up, and the states with most votes are found by Viterbi's method.
    """
    half_s = float(np.median(excess_s[seen])) / 2
    wrong = np.clip(noise.odds_of(half_s), _ODDS[0], 0.49)
    by_chance = np.log(len(excess_s) / FALSE_ALARMS) / np.log((1 - wrong) / wrong)
    cost = max(by_chance, LEAST_STEPS - 0.5) / 2
    votes = np.where(excess_s >= half_s, 1.0, -1.0).tolist()
    leads = np.array(
        list(itertools.accumulate(votes, lambda lead, vote: min(max(lead, -cost), cost) + vote))
    )
    decided = np.append(np.flatnonzero(np.abs(leads[:-1]) >= cost), len(leads) - 1)
    slow = leads[decided[decided.searchsorted(np.arange(len(leads)))]] > 0
    run = np.cumsum(np.diff(slow, prepend=False))
    return np.asarray(slow & np.isin(run, run[slow & seen]))
