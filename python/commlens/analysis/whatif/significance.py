"""The one rule that says which scenarios a report names.

A scenario must be beyond chance, which `analysis/chance.py` decides as its ranks are selected. And
it must matter: fixing it must gain `MIN_GAIN` of a step more than the same fix gains a healthy job.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.simulator import Change, StepSimulator

MIN_GAIN = 0.04  # of a step, since healthy GPUs of one kind differ by two or three percent
MIN_GAIN_S = 0.001  # waking a thread can take this long, so a shorter gain is not to be had
# What a healthy job has too, and no fix takes away.
HICCUP_S = 0.25  # a host can stall this long once or twice in a run, to write pages back for one
JITTER = 0.06  # the mean deviation of equal work, on cores or GPUs that are shared or throttled
TICK_S = 0.004  # Linux's scheduler tick, by which equal work on busy cores differs in any case
EXPOSED = 0.1  # of a step, since the last gradients have no compute left to overlap with


def least_gain_s(step_s: float) -> float:
    """The least that a slowdown must cost a step of this length."""
    return max(MIN_GAIN * step_s, MIN_GAIN_S)


class Gains:
    """What fixing each scenario gains, as a share of the simulated step.

    A scenario is known by its place in the list. `alone` is what each gains by itself, and `last`
    what it gains once the others are fixed, since one slowdown can hide another. `significant`
    has those that pass the rule, the costliest first.
    """

    def __init__(self, simulator: StepSimulator, scenarios: Sequence[Scenario]) -> None:
        self._simulator, self._scenarios = simulator, scenarios
        self._known: dict[frozenset[int], float] = {}
        each = [frozenset([index]) for index in range(len(scenarios))]
        # A gain that is only a bound is not counted on, and must outlast the other fixes.
        sure = frozenset(index for index, one in enumerate(scenarios) if not one.is_upper_bound)
        others, both = [sure - one for one in each], [sure | one for one in each]
        self._simulate([frozenset(), *each, *others, *both])
        self.unchanged_s = self._known[frozenset()]
        self.alone = self.of(each)
        self.last = np.subtract(self.of(both), self.of(others)).tolist()

        def matters(index: int) -> bool:
            gain = (max if index in sure else min)(self.alone[index], self.last[index])
            gain_s = gain * self.unchanged_s
            healthy_s = scenarios[index].healthy_gain_s(gain_s, self.unchanged_s)
            return gain_s - healthy_s >= least_gain_s(self.unchanged_s)

        kept = filter(matters, range(len(scenarios)))
        self.significant = sorted(kept, key=lambda index: -round(self.alone[index], 9))

    def of(self, sets: Sequence[frozenset[int]]) -> list[float]:
        """What each set of scenarios gains when all of them are fixed."""
        self._simulate(sets)
        whole_s = self._known[frozenset()]
        return [1 - self._known[fixed] / whole_s if whole_s > 0 else 0 for fixed in sets]

    def _simulate(self, sets: Iterable[frozenset[int]]) -> None:
        fresh = [each for each in dict.fromkeys(sets) if each not in self._known]
        changes = [
            sum((self._scenarios[index].change for index in sorted(each)), Change())
            for each in fresh
        ]
        self._known |= zip(fresh, self._simulator.step_s(changes).tolist(), strict=True)
