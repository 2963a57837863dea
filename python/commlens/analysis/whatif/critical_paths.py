"""The chain of compute and transfers that decided how long each of some steps took."""

import numpy as np

from commlens.analysis.arrays import Integers
from commlens.analysis.timeline.building import Timeline
from commlens.analysis.whatif.actions import actions_of
from commlens.analysis.whatif.graph import graph_of
from commlens.analysis.whatif.sampling import Sample
from commlens.analysis.whatif.simulator import PathPart, StepSimulator


class CriticalPaths:
    """The simulator's longest paths through some steps of a window, each step taken by itself."""

    def __init__(self, timeline: Timeline, steps: Integers) -> None:
        ops, actions = timeline.ops, actions_of(timeline)
        self._ranks = ops.events.arrays.ranks
        # A path is only known if all that it could pass through is.
        unmatched = (timeline.waits.blocked_s > 0) & ~ops.matches.matched
        unknown = np.isnan(actions.work_s) | (unmatched | ~ops.events.ok)[actions.event]
        waited = np.intersect1d(steps, actions.step[actions.waits])
        self._steps = known = np.setdiff1d(waited, actions.step[unknown])
        if len(known):
            sample = Sample(known, known * 0, np.arange(len(known)), np.ones(len(known)))
            graph = graph_of(timeline, actions, sample, np.arange(len(self._ranks)))
            self._simulator = StepSimulator(graph, sample)

    def of(self, step: int) -> list[PathPart] | None:
        """None for a step with ops that are unfinished, untimed or not matched across ranks."""
        return self._simulator.critical_path(step, self._ranks) if step in self._steps else None
