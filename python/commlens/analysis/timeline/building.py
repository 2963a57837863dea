"""Builds the tables of one window."""

from functools import cached_property

from commlens.analysis.ops.calls import RunArrays
from commlens.analysis.steps.run_steps import RunSteps
from commlens.analysis.timeline.actors import Actors, find_actors
from commlens.analysis.timeline.ops import Ops, Window
from commlens.analysis.timeline.waits import Waits


class Timeline:
    """The ops of one window, and the waits that they caused."""

    def __init__(self, arrays: RunArrays, steps: RunSteps, window: Window) -> None:
        self.ops = Ops(arrays, steps, window)

    @cached_property
    def actors(self) -> Actors:
        return find_actors(self.ops)

    @cached_property
    def waits(self) -> Waits:
        return Waits(self.ops, self.actors)
