"""The one rule that says which scenarios a report names.

A scenario must be beyond chance, which `analysis/chance.py` decides as its ranks are selected. And
it must matter: fixing it must gain `MIN_GAIN` of a step more than the same fix gains a healthy job.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from commlens.analysis.whatif.simulator import Change, StepSimulator

MIN_GAIN = 0.04  # of a step, since healthy GPUs of one kind differ by two or three percent
MIN_GAIN_S = 0.001  # waking a thread can take this long, so a shorter gain is not to be had
# What a healthy job has too, and no fix takes away.
HICCUP_S = 0.25  # a host can stall this long once or twice in a run, to write pages back for one
JITTER = 0.06  # the mean deviation of equal work, on cores or GPUs that are shared or throttled
TICK_S = 0.004  # Linux's scheduler tick, by which equal work on busy cores differs in any case
EXPOSED = 0.1  # of a step, since the last gradients have no compute left to overlap with
SMALL_BYTES = 2**16  # up to which an op's time is latency, and hardly grows with its size


def least_gain_s(step_s: float) -> float:
    """The least that a slowdown must cost a step of this length."""
    return max(MIN_GAIN * step_s, MIN_GAIN_S)


class Candidate(Protocol):
    """What the rule needs to know of a scenario."""

    @property
    def change(self) -> Change: ...
    @property
    def remedy(self) -> Change | None: ...
    @property
    def is_upper_bound(self) -> bool: ...
    @property
    def is_by_design(self) -> bool: ...
    def healthy_gain_s(self, gain_s: float, step_s: float) -> float: ...


class Gain(NamedTuple):
    """What fixing one scenario gains. One slowdown can hide another, so the order matters."""

    alone: float
    last: float  # once all others are fixed
    in_order: float  # once those before it are, so that these add up
    of_remedy: float  # the part of that which following its advice gains


class Gains:
    """What fixing each scenario gains, as a share of the simulated step.

    A scenario is known by its place in the list. `significant` has those that pass the rule. Each
    is the one that gains most once those before it are fixed. But a fault is fixed before the job's
    design is changed, unless that gains twice as much.
    """

    def __init__(self, simulator: StepSimulator, scenarios: Sequence[Candidate]) -> None:
        self._simulator, self._scenarios = simulator, scenarios
        self._known: dict[frozenset[int], float] = {}
        each = [frozenset([index]) for index in range(len(scenarios))]
        # A gain that is only a bound is not counted on, and must outlast the other fixes.
        sure = frozenset(index for index, one in enumerate(scenarios) if not one.is_upper_bound)
        others, both = [sure - one for one in each], [sure | one for one in each]
        self._simulate([frozenset(), *each, *others, *both])
        self.unchanged_s = self._known[frozenset()]
        alone = self.of(each)
        last = np.subtract(self.of(both), self.of(others)).tolist()

        def matters(index: int) -> bool:
            gain = (max if index in sure else min)(alone[index], last[index])
            gain_s = gain * self.unchanged_s
            healthy_s = scenarios[index].healthy_gain_s(gain_s, self.unchanged_s)
            return gain_s - healthy_s >= least_gain_s(self.unchanged_s)

        self.significant: dict[int, Gain] = {}
        self.total = 0.0
        left, fixed = list(filter(matters, range(len(scenarios)))), frozenset[int]()
        while left:
            gains = np.subtract(self.of([fixed | {index} for index in left]), self.total)
            weights = [1 / 2 if scenarios[index].is_by_design else 1 for index in left]
            best = int(np.argmax(np.round(gains * weights, 9)))
            index = left.pop(best)
            gain = of_remedy = max(float(gains[best]), 0)
            if remedy := scenarios[index].remedy:
                [step_s] = simulator.step_s([self._change(fixed) + remedy])
                of_remedy = min(1 - float(step_s) / self.unchanged_s - self.total, gain)
            self.significant[index] = Gain(alone[index], last[index], gain, of_remedy)
            self.total, fixed = self.total + gain, fixed | {index}

    def of(self, sets: Sequence[frozenset[int]]) -> list[float]:
        """What each set of scenarios gains when all of them are fixed."""
        self._simulate(sets)
        whole_s = self._known[frozenset()]
        return [1 - self._known[fixed] / whole_s if whole_s > 0 else 0 for fixed in sets]

    def _simulate(self, sets: Iterable[frozenset[int]]) -> None:
        fresh = [each for each in dict.fromkeys(sets) if each not in self._known]
        steps_s = self._simulator.step_s(list(map(self._change, fresh)))
        self._known |= zip(fresh, steps_s.tolist(), strict=True)

    def _change(self, fixed: frozenset[int]) -> Change:
        return sum((self._scenarios[index].change for index in sorted(fixed)), Change())
