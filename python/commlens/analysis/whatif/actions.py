"""What each rank did, in order: it worked, launched an op, waited for one, or ended a step."""

from typing import NamedTuple

import numpy as np

from commlens.analysis.arrays import Flags, Floats, Integers, in_order, last_until, latest_earlier
from commlens.analysis.steps.boundaries import UNKNOWN_NS
from commlens.analysis.steps.run_steps import RunSteps
from commlens.analysis.timeline.building import Timeline
from commlens.record.column import Column


class Actions(NamedTuple):
    """By process and time. An action that neither launches nor waits ends its step."""

    event: Integers  # of a step's end, the last that the step launched
    process_index: Integers
    step: Integers
    launches: Flags
    waits: Flags  # a blocking call does both
    free_since: Floats  # when the action before was over; -inf for the first
    work_s: Floats  # from then until this one; NaN where that isn't known
    until: Floats


def actions_of(timeline: Timeline, steps: RunSteps) -> Actions:
    process_index, begin = timeline.ops.events.process_index, timeline.ops.times.ready
    held_from, held_to = timeline.waits.held_from, timeline.waits.held_to
    # On a GPU, ops of different streams don't start in the order of their launch.
    launched = np.arange(len(process_index))[in_order(process_index, begin)]
    begin, held_from, held_to = begin[launched], held_from[launched], held_to[launched]
    step = (
        np.maximum.accumulate(timeline.ops.step[launched] + 1 + (process_index << 40))
        - (process_index << 40)
        - 1
    )
    is_last = np.diff(process_index, append=-1) != 0
    following = np.where(is_last, np.inf, np.roll(begin, -1))

    waited = held_to >= held_from
    at_once = waited & (held_from <= begin) & (held_to <= following)
    later = np.flatnonzero(waited & ~at_once)
    lasts = np.flatnonzero(is_last | (np.diff(step, append=-2) != 0))
    marked = _marked(timeline, steps, "end_ns", process_index[lasts], step[lasts])
    marked = marked.clip(begin[lasts], following[lasts])
    if len(later):
        # A host that runs ahead of its GPU marks the end before the step's last waits.
        wait = last_until(
            process_index[later], held_to[later], process_index[lasts], following[lasts]
        )
        marked = np.maximum(marked, np.where(wait >= 0, held_to[later[wait]], -np.inf))

    # A wait stands where it ends, as the rank may launch more on other streams until then.
    rows = np.concatenate([np.arange(len(process_index)), later, lasts])
    at = np.concatenate([begin, held_to[later], np.fmin(marked, following[lasts])])
    order = _merged(
        process_index[rows], at, len(process_index), np.concatenate([later, lasts]), following
    )
    since = np.concatenate([begin, held_from[later], marked])[order]
    until = np.concatenate([np.where(at_once, held_to, begin), held_to[later], marked])[order]
    launches = order < len(process_index)
    waits = np.concatenate([at_once, np.ones(len(later), np.bool_), np.zeros(len(lasts), np.bool_)])
    rows, waits = rows[order], waits[order]
    del order, at, begin, held_from, held_to, following  # this is the peak of a window's memory
    process_index, step = process_index[rows], step[np.cumsum(launches) - 1]

    unmarked = np.isnan(until)
    until[unmarked], since[unmarked] = -np.inf, np.inf
    free_since = latest_earlier(process_index, until)
    opens = np.flatnonzero(
        (np.diff(process_index, prepend=-1) != 0) | (np.diff(step, prepend=-2) > 1)
    )
    started = np.minimum(
        _marked(timeline, steps, "start_ns", process_index[opens], step[opens]), since[opens]
    )
    free_since[opens] = np.where(np.isnan(started), free_since[opens], started)
    idle_from = np.minimum(since, -latest_earlier(-process_index[::-1], -since[::-1])[::-1])
    work_s = np.where(unmarked, 0, np.maximum(idle_from - free_since, 0))
    work_s[np.isinf(work_s)] = np.nan
    until = np.maximum(until, free_since)
    return Actions(launched[rows], process_index, step, launches, waits, free_since, work_s, until)


def _merged(
    process_index: Integers, at: Floats, launches: int, after: Integers, following: Floats
) -> Integers:
    """The order of the launches, which come first and are sorted, and of the other actions.

    Each of those comes `after` a launch, and nearly always before the one that follows it.
    """
    at, after = at[launches:], after.copy()
    overtaken = np.flatnonzero(at > following[after])
    if len(overtaken):
        # Complex numbers sort by their real part first, which makes this one search for all ranks.
        keys, wanted = (
            process_index[:launches].astype(complex),
            process_index[after[overtaken]].astype(complex),
        )
        keys.imag, wanted.imag = following, at[overtaken]
        after[overtaken] = keys.searchsorted(wanted)
    others = np.lexsort((at, after))
    return np.insert(np.arange(launches), after[others] + 1, launches + others)


def _marked(
    timeline: Timeline, steps: RunSteps, name: str, process_index: Integers, step: Integers
) -> Floats:
    """When these ranks marked the start or the end of these steps; NaN if they didn't."""
    if not steps.is_marked or not len(steps.marks.process_index):
        return np.full(len(process_index), np.nan)
    rows = steps.marks.find(process_index, step)
    marks_ns = getattr(steps.marks, name)[rows]
    column = Column(marks_ns, (rows >= 0) & (marks_ns != UNKNOWN_NS))
    return timeline.ops.clocks.align(timeline.ops.events.arrays.clocks[process_index], column)[0]
