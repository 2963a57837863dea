"""How the length of a job's steps changes: in its warm-up, and later for the worse."""

from dataclasses import dataclass

import numpy as np

from commlens.analysis.arrays import Floats, Integers
from commlens.wording import time_text

_LONGER = 1.25  # than three in four of the steps that follow
_RECOMPILED_STEPS, _RECOMPILED = 4, 3  # among the first few, one far longer than all that follow
_MOST_WARMUP, _FOLLOWING, _LEAST_FOLLOWING = 50, 20, 3
_SLOWER, _LEAST_STEPS = 1.08, 5


@dataclass(frozen=True)
class SlowerFrom:
    """The median step before and from a step on."""

    step: int
    before_s: float
    after_s: float

    @property
    def text(self) -> str:
        return (
            f"The job is slower from step {self.step} on: a step takes "
            f"{time_text(self.after_s)}, and took {time_text(self.before_s)} before."
        )


def count_warmup(lengths_s: Floats) -> int:
    """How many of the first steps are too long to say anything of the rest."""
    count = 0
    for index in range(min(len(lengths_s) - _LEAST_FOLLOWING, len(lengths_s) // 2, _MOST_WARMUP)):
        following_s = lengths_s[index + 1 : index + 1 + _FOLLOWING]
        if index == count and lengths_s[index] > _LONGER * np.quantile(following_s, 0.75):
            count += 1
        elif index >= _RECOMPILED_STEPS:
            break
        elif lengths_s[index] > _RECOMPILED * following_s[_RECOMPILED_STEPS:].max(initial=0) > 0:
            count = index + 1
    return count


def find_slower_from(steps: Integers, lengths_s: Floats) -> SlowerFrom | None:
    """The one step from which nearly all are longer than nearly all before it, if there is one."""
    if len(steps) < 2 * _LEAST_STEPS:
        return None
    clipped_s = lengths_s.clip(max=np.sort(lengths_s)[-_LEAST_STEPS])
    before = np.arange(1, len(steps))
    shortfall_s = np.cumsum(clipped_s.mean() - clipped_s)[:-1]
    first = int((shortfall_s / np.sqrt(before * before[::-1])).argmax()) + 1
    early_s, late_s = lengths_s[:first], lengths_s[first:]
    if min(len(early_s), len(late_s)) < _LEAST_STEPS:
        return None
    before_s, after_s = float(np.median(early_s)), float(np.median(late_s))
    if after_s < _SLOWER * before_s or np.quantile(late_s, 0.1) <= np.quantile(early_s, 0.8):
        return None
    return SlowerFrom(int(steps[first]), before_s, after_s)
