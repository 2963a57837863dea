"""What every kind of slowdown has in common. Each is a file in `scenarios/`."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from commlens.analysis.arrays import Floats, Integers
from commlens.analysis.causes.explanation import Explanation, explain
from commlens.analysis.whatif.contrasts import SlowVsBaseline
from commlens.analysis.whatif.findings import SlowGroup
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.simulator import Change
from commlens.analysis.whatif.wording import Wording


def _no_ranks() -> Integers:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, kw_only=True)
class Scenario(abc.ABC):
    """Something that may slow a job down, and the change to simulate that would fix it."""

    kind: ClassVar[str]  # its name in JSON and in metrics
    title: ClassVar[str]  # its name for people
    bottleneck: ClassVar[str]  # completes "The bottleneck is"
    balances: ClassVar[bool] = False  # it is about ranks whose compute differs
    is_by_design: ClassVar[bool] = False  # the job was set up so, and nothing is broken
    names_hosts: ClassVar[bool] = True  # the hosts of the ranks that it names may be at fault

    change: Change
    step_indices: Integers  # the steps that it is in
    launch: int  # the graph's row that launches the op which it delays most
    is_upper_bound: bool = False  # the record can't show that all the gain is to be had
    rank_indices: Integers = field(default_factory=_no_ranks)  # that it names
    may_be_waiting: Integers = field(default_factory=_no_ranks)  # late too, perhaps for those
    excess_s: Floats | None = None  # by step and rank, the work that is too much
    contrast: SlowVsBaseline | None = None  # where to look for its cause, if it is about compute
    slow_groups: tuple[SlowGroup, ...] = ()
    # For the table of advice: what the scenario saw, the values for the row's text, and what
    # following the row would change, where that is less than `change`.
    cause: str | None = None
    purpose: str | None = None  # of the ops that the remedy is for, if `launch` may have another
    facts: Mapping[str, object] = field(default_factory=dict)
    remedy: Change | None = None

    def healthy_gain_s(self, gain_s: float, step_s: float) -> float:
        """How much of its gain the same fix would also bring a healthy job."""
        return 0

    def explain(self, model: StepModel) -> Explanation:
        """What its ranks were doing."""
        if self.contrast is None:
            return Explanation()
        return explain(self.contrast.spans(model.graph, model.segments), model.activity)

    def name_bottleneck(self, words: Wording) -> str:
        return self.bottleneck

    @abc.abstractmethod
    def describe(self, words: Wording) -> str:
        """What is wrong, as a clause that follows the title."""
