"""What may be slowing a job down, before a replay has said how much."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from commlens.analysis.arrays import Floats, Integers
from commlens.analysis.whatif.contrasts import Contrast
from commlens.analysis.whatif.replay import Change

Kind = Literal["rank", "stage", "imbalance", "pause", "link", "communication"]
SPREAD = 1.4826  # from a median absolute deviation to a standard deviation


def _none() -> Integers:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Suspect:
    kind: Kind
    change: Change  # that would mend it
    least_share: float  # of a step that mending it must gain, or healthy jobs would have it too
    rows: Integers  # the steps that it is in, of the table
    action: int  # the launch that it delays most, in the graph
    columns: Integers = field(default_factory=_none)  # the ranks that it names, of the table
    excess_s: Floats | None = None  # by the table's steps and ranks, the work that is too much
    detail: Any = None  # what its sentence needs
    contrast: Contrast | None = None  # if it is about work
