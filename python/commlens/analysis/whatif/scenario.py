"""What every kind of slowdown has in common. Each kind is a file in `scenarios/`."""

import abc
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from commlens.analysis.arrays import Floats, Integers
from commlens.analysis.whatif.contrasts import SlowVsBaseline
from commlens.analysis.whatif.findings import SlowGroup
from commlens.analysis.whatif.simulator import Change
from commlens.analysis.whatif.wording import Wording


def _no_ranks() -> Integers:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, kw_only=True)
class Scenario(abc.ABC):
    """Something that may slow a job down, and the change to simulate that would fix it."""

    kind: ClassVar[str]  # its name in JSON and in metrics
    title: ClassVar[str]  # its name for people
    is_about_transfers: ClassVar[bool] = False  # and not about compute
    is_upper_bound: ClassVar[bool] = False  # the record can't show that all the gain is to be had

    change: Change
    step_indices: Integers  # the steps that it is in
    launch: int  # the graph's row that launches the op which it delays most
    rank_indices: Integers = field(default_factory=_no_ranks)  # that it names
    may_be_waiting: Integers = field(default_factory=_no_ranks)  # late too, perhaps for those
    excess_s: Floats | None = None  # by step and rank, the work that is too much
    contrast: SlowVsBaseline | None = None  # where to look for its cause, if it is about compute
    slow_groups: tuple[SlowGroup, ...] = ()

    def healthy_gain_s(self, gain_s: float, step_s: float) -> float:
        """How much of its gain the same fix would also bring a healthy job."""
        return 0

    @abc.abstractmethod
    def describe(self, words: Wording) -> str:
        """What is wrong, as a clause that follows the title."""

    @abc.abstractmethod
    def advise(self, words: Wording) -> str:
        """What to do about it, in whole sentences."""
