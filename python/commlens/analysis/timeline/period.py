"""Finds the iterations in one rank's ops."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlens.analysis.arrays import Floats, Groups, by_lane

_MIN_REPEATS = 3
_ALIKE = 0.7  # of the repeats, and of all ops
_MAX_CANDIDATES = 200
_MAX_PHRASE = 3

Positions = NDArray[np.int64]


def find_step_ends(kinds: Positions, sizes: Positions, times: Floats) -> Positions | None:
    """The positions of the ops that end an iteration, or None if nothing repeats."""
    # Sizes tell DDP's buckets apart, but in some jobs they are new every time.
    for tokens in (Groups.of(kinds, sizes).ids, kinds):
        candidates = [each for phrases in _phrases(tokens) for each in _recurring(phrases)]
        candidates.sort(key=lambda positions: (-len(positions), -positions[-1]))
        if (ends := _choose(candidates, sizes.astype(np.float64), times)) is not None:
            return ends
    return None


def _phrases(tokens: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Each op alone, and with those that follow it: in a pipeline no one op is once a step."""
    phrases = tokens
    for ahead in range(1, _MAX_PHRASE + 1):
        yield phrases
        phrases = Groups.of(phrases, np.roll(tokens, -ahead)).ids


def _recurring(tokens: NDArray[Any]) -> list[Positions]:
    """The ops that come back after the same number of ops, all through the run."""
    counts = np.bincount(tokens)
    order = by_lane(tokens)
    firsts = np.cumsum(counts) - counts
    frequent = np.flatnonzero(counts >= _MIN_REPEATS)
    found = []
    for token in frequent[np.argsort(counts[frequent], kind="stable")][:_MAX_CANDIDATES]:
        positions = order[firsts[token] : firsts[token] + counts[token]]
        gaps = np.diff(positions)
        typical = np.median(gaps)
        alike = np.abs(gaps - typical) <= (1 + typical // 10 if len(gaps) >= 5 else 0)
        if alike.mean() >= _ALIKE and gaps[alike].sum() + 2 * typical >= _ALIKE * len(tokens):
            found.append(positions)
    return found


def _choose(candidates: list[Positions], sizes: Floats, times: Floats) -> Positions | None:
    """Layers and microbatches repeat within a step, and logging repeats over several.

    What sets a step apart is the work that it adds: a rarer op marks the true step if the rounds
    that contain it are clearly longer, or move clearly more.
    """
    if not candidates:
        return None
    chosen = candidates[0]
    for rarer in candidates[1:]:
        if len(rarer) > len(chosen) / 1.5:
            continue
        contains = np.diff(np.searchsorted(rarer, chosen, side="right")) > 0
        if contains.any() and not contains.all():
            rounds = (np.diff(np.cumsum(sizes)[chosen]), np.diff(times[chosen]))
            if any(np.median(each[contains]) > 1.5 * np.median(each[~contains]) for each in rounds):
                chosen = rarer
    return chosen
