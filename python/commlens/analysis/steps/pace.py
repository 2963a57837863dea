"""How the length of a job's steps changes: in its warm-up, and later for the worse."""

from dataclasses import dataclass

import numpy as np

from commlens.analysis.arrays import Floats, Integers
from commlens.wording import time_text

# A step is warm-up if it takes a quarter longer than three in four of the next 20.
_WARMUP_RATIO, _FOLLOWING = 1.25, 20
_MOST_WARMUP = 50  # cuDNN's autotuning, allocators and compilers have settled long before
_LEAST_FOLLOWING = 3  # steps that are left to compare with
# torch.compile often compiles again in one of the first four steps, which then takes over three
# times as long as any later one.
_RECOMPILED_STEPS, _RECOMPILED_RATIO = 4, 3
_LEAST_RATIO = 1.05  # a GPU that warms up, or a host that gets busier, slows a job by less
_LEAST_STEPS = 5  # on either side of a change, so that an evaluation or a pause is none
_SIGMAS = 3.5  # once in 4,000, since a run has about ten different places to try
_STEADY_RISES = 3  # two can be a change, and the few steps in which it came about
_NEARLY_ALL = 0.97  # of the pairs of an early and a late step, where too few reach those odds


@dataclass(frozen=True)
class SlowerFrom:
    """A job has become slower. The times are the median step before and from `step` on."""

    step: int
    before_s: float
    after_s: float

    @property
    def text(self) -> str:
        return (
            f"The job is slower from step {self.step} on: step time is "
            f"{time_text(self.after_s)}, and was {time_text(self.before_s)} before."
        )


def count_warmup(lengths_s: Floats) -> int:
    """How many of the first steps are too long to say anything of the rest."""
    count = 0
    for index in range(min(len(lengths_s) - _LEAST_FOLLOWING, len(lengths_s) // 2, _MOST_WARMUP)):
        following_s = lengths_s[index + 1 : index + 1 + _FOLLOWING]
        longest_s = following_s[_RECOMPILED_STEPS:].max(initial=0)
        if index == count and lengths_s[index] > _WARMUP_RATIO * np.quantile(following_s, 0.75):
            count += 1
        elif index >= _RECOMPILED_STEPS:
            break
        elif lengths_s[index] > _RECOMPILED_RATIO * longest_s > 0:
            count = index + 1
    return count


def find_slower_from(
    steps: Integers, lengths_s: Floats, least_steps: int = _LEAST_STEPS, sigmas: float = _SIGMAS
) -> SlowerFrom | None:
    """The step from which the job has stayed slower, if there is one, for report and monitor."""
    if len(steps) < 2 * least_steps:
        return None
    # The likeliest place of a change. The longest few steps, such as checkpoints, get no say.
    clipped_s = lengths_s.clip(max=np.sort(lengths_s)[-least_steps])
    before = np.arange(1, len(steps))
    shortfall_s = np.cumsum(clipped_s.mean() - clipped_s)[:-1]
    first = int((shortfall_s / np.sqrt(before * before[::-1])).argmax()) + 1
    early_s, late_s = lengths_s[:first], lengths_s[first:]
    if min(len(early_s), len(late_s)) < least_steps:
        return None
    before_s, after_s = float(np.median(early_s)), float(np.median(late_s))
    if after_s < _LEAST_RATIO * before_s or not _is_beyond_chance(early_s, late_s, sigmas):
        return None
    return SlowerFrom(int(steps[first]), before_s, after_s)


def grows_steadily(lengths_s: Floats) -> bool:
    """Whether the steps become slower three times or more, and not once or twice for good."""

    def rises(some_s: Floats, most: int) -> int:
        if not most or not (slower := find_slower_from(np.arange(len(some_s)), some_s)):
            return 0
        return 1 + sum(rises(each, most - 1) for each in np.split(some_s, [slower.step]))

    return rises(lengths_s, _STEADY_RISES) >= _STEADY_RISES


def _is_beyond_chance(early_s: Floats, late_s: Floats, sigmas: float) -> bool:
    """The test of Mann and Whitney. It goes by order alone, so a pause counts as just one step."""
    pairs, wins = len(early_s) * len(late_s), np.sort(early_s).searchsorted(late_s).sum()
    sigma = np.sqrt(pairs * (len(early_s) + len(late_s) + 1) / 12)
    return bool(wins >= min(pairs / 2 + sigmas * sigma, _NEARLY_ALL * pairs))
