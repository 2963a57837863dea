"""What a record keeps of a whole run, also of the steps whose events are gone."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlens.record import layout
from commlens.record.column import Integers
from commlens.record.definitions import DamagedError, Definitions
from commlens.record.stacks import Frame


class Milestones(NamedTuple):
    """The ends of steps from all over a run. Each round of an optimizer counts as a step."""

    steps: Integers
    end_ns: Integers
    idle_ns: Integers  # in `commlens.idle()`, from the start of the run


class RankIncident(NamedTuple):
    """Steps that took one rank far longer than usual. The times are sums over those steps."""

    first_step: int
    last_step: int
    lost_s: float
    work_s: float | None  # how much longer it was not blocked; None if its waits were not timed
    cause: Frame | None  # the line at which its time grew most
    cause_s: float


NO_MILESTONES = Milestones(*np.zeros((3, 0), np.int64))


def milestones_of(cells: NDArray[Any]) -> Milestones:
    if not len(cells):
        return NO_MILESTONES
    steps, firsts = np.unique(layout.NUMBER.of(cells["stamp"]), return_index=True)
    return Milestones(steps, cells["end_ns"][firsts], cells["idle_ns"][firsts])


def incidents_of(cells: NDArray[Any], definitions: Definitions) -> tuple[RankIncident, ...]:
    incidents = []
    for stamp, span, steps, lost_ns, work_ns, cause_ns, cause, timed_steps, _ in cells.tolist():
        frame, first = None, stamp >> layout.NUMBER.shift
        with contextlib.suppress(DamagedError):
            frame = definitions.place(cause)
        work_s = work_ns / 1e9 * steps / timed_steps if timed_steps else None
        incidents.append(
            RankIncident(first, first + span, lost_ns / 1e9, work_s, frame, cause_ns / 1e9)
        )
    return tuple(incidents)
