"""How long each rank worked in each step. That is all that the model keeps of a whole long run."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlens.analysis.arrays import Flags, Floats, Groups, Integers, Runs, hashed, known
from commlens.analysis.steps.run_steps import RunSteps
from commlens.analysis.timeline.building import Timeline
from commlens.analysis.whatif.actions import Actions
from commlens.record import layout

RankStepStats = NDArray[Any]
"""Rows of `_STATS`. A step that is in two windows has two for a rank."""

_STATS = np.dtype(
    [
        ("step", np.int64),
        ("first", np.int64),  # the number of the first event
        ("process_index", np.int32),
        ("events", np.int32),
        ("span", np.int32),  # from the first event's number to the last's, with other threads' ops
        ("work_s", np.float32),  # NaN if some of the step is not on record
        ("signature", np.uint32),  # of which ops ran how often
        ("linked", np.bool_),  # some op is
        ("timed", np.bool_),  # some op has exact times
        ("matched", np.bool_),  # all are matched
    ]
)


def step_stats_of(timeline: Timeline, actions: Actions) -> RankStepStats:
    """Sums the actions of one window up."""
    events, event, launches = timeline.ops.events, actions.event, actions.launches
    own = timeline.ops.own[event]
    cells = Runs.of(~own, actions.process_index, actions.step)
    firsts = cells.firsts[own[cells.firsts]]

    opens = np.diff(events.process_index, prepend=-1) != 0
    skips = np.diff(events.number, prepend=0) != 1
    skips &= ~events.arrays.has_other_worlds[events.process_index]
    resumes = np.where(opens, events.number != 0, skips)
    resumes |= events.unsampled | (np.roll(events.unsampled, 1) & ~opens)
    if (in_background := timeline.actors.in_background).any():
        kept = np.flatnonzero(~in_background)
        resumes[kept] = np.diff(np.cumsum(resumes)[kept], prepend=0) > 0
    first = cells.min(np.where(launches, events.number[event], 2**62))
    # On the host, a message that nobody waits for stays pending.
    may_stay_pending = events.is_message & events.calls.on_host[events.call]
    unfinished = (events.status != layout.OK) & ~may_stay_pending
    columns = {
        "step": actions.step[firsts],
        "process_index": actions.process_index[firsts],
        "first": first,
        "span": (cells.max(events.number[event] * launches) - first).clip(0),
        "events": cells.sum(launches),
        "work_s": cells.sum(np.where((resumes | unfinished)[event], np.nan, actions.work_s)),
        "signature": cells.sum(hashed(events.calls.role_key)[events.call[event]] * launches)
        % 2**32,
        "linked": cells.max(timeline.ops.matches.linked[event]),
        "timed": cells.max(
            (known(timeline.ops.times.start) & events.calls.times_exact[events.call])[event]
        ),
        "matched": cells.min(timeline.ops.matches.matched[event]),
    }
    stats = np.zeros(len(firsts), _STATS)
    for name, values in columns.items():
        stats[name] = values[: len(stats)]
    return stats


@dataclass(frozen=True)
class WorkTable:
    """Each rank's compute in each step, with a row for a step and a column for a rank.

    It has the steps that can be judged, and the ranks that take part in most of them.
    """

    steps: Integers
    process_indices: Integers
    step_s: Floats
    work_s: Floats
    signature: Integers
    events: Integers  # by step
    follows: Flags  # by step: no other step with ops lies between it and the one before
    is_comparable: bool  # not if no op is matched across ranks, as in one rank's trace


def tabulate(stats: RankStepStats, steps: RunSteps, *, paused: bool) -> WorkTable:
    """A rank that `paused` its recording may have spent unrecorded time in ops."""
    rows = Groups.of(stats["step"])
    numbers, ranks = stats["step"][rows.firsts], int(stats["process_index"].max(initial=0)) + 1
    cell = rows.ids * ranks + stats["process_index"]

    def table(values: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(cell, values, len(numbers) * ranks).reshape(-1, ranks)

    present = table(stats["events"]) > 0
    active = _in_most_steps(present, np.asarray(table(stats["first"] == 0).any(axis=0)))
    work_s, whole = table(stats["work_s"])[:, active], present[:, active].all(axis=1)
    # A rank's first work in a step reaches back to its last op.
    judged = whole & np.append(True, whole)[:-1] & ~np.isnan(work_s).any(axis=1)
    judged &= np.isin(numbers, steps.steady_numbers)
    if paused:
        judged &= rows.sum(~stats["matched"]) == 0
    comparable = judged & (rows.sum(stats["linked"]) > 0) & (active.sum() > 1)
    judged = (
        comparable if comparable.any() else judged & (rows.sum(stats["timed"]) > 0) & active.any()
    )
    follows = np.append(False, judged)[:-1]
    if steps.boundaries.is_sample:
        follows &= np.diff(numbers, prepend=0) == 1
    return WorkTable(
        steps=numbers[judged],
        process_indices=np.flatnonzero(active),
        step_s=steps.lengths_s[steps.steps.searchsorted(numbers[judged])],
        work_s=work_s[judged],
        signature=(table(stats["signature"])[judged][:, active] % 2**32).astype(np.int64),
        events=rows.sum(stats["events"])[judged].astype(np.int64),
        follows=follows[judged],
        is_comparable=bool(comparable.any()),
    )


def _in_most_steps(present: Flags, whole: Flags) -> Flags:
    """By rank, from the step at which the records that are not `whole` have all begun."""
    if not present.size:
        return whole
    firsts = present.argmax(axis=0)
    late = present[int(max(np.median(firsts), firsts[~whole].max(initial=0))) :]
    return np.asarray(2 * late.sum(axis=0) > len(late))
