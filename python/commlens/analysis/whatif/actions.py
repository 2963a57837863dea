"""What each rank's step did, in order: it computed, launched an op, waited for one, or ended."""

from typing import NamedTuple

import numpy as np

from commlens.analysis.arrays import (
    Flags,
    Floats,
    Integers,
    in_order,
    last_until,
    latest_earlier,
    paired,
)
from commlens.analysis.steps.boundaries import UNKNOWN_NS
from commlens.analysis.timeline.building import Timeline
from commlens.analysis.timeline.ops import Ops
from commlens.record.column import Column


class Actions(NamedTuple):
    """The launches, waits and ends of steps of each rank, with the compute before each.

    They are sorted by process and time. One that neither launches nor waits ends its step.
    """

    event: Integers  # its row of `Ops`. For the end of a step, the last that the step launched.
    process_index: Integers
    step: Integers
    launches: Flags
    waits: Flags  # a blocking call does both
    free_since: Floats  # when the action before was over; -inf for the first
    work_s: Floats  # from then until this one; NaN where that isn't known
    until: Floats  # when it was over


def actions_of(timeline: Timeline) -> Actions:
    ops, actors = timeline.ops, timeline.actors
    # On a GPU, ops of different streams don't start in the order of their launch.
    launched = np.arange(len(ops))[in_order(ops.events.process_index, actors.reached)]
    launched = launched[~actors.in_background[launched]]
    process, begin = ops.events.process_index[launched], actors.reached[launched]
    from_s, to_s = timeline.waits.from_s[launched], timeline.waits.to_s[launched]
    apart = (process << 40) + 1  # so that one running maximum serves all processes
    step = np.maximum.accumulate(ops.step[launched] + apart) - apart
    is_last = np.diff(process, append=-1) != 0
    following = np.where(is_last, np.inf, np.roll(begin, -1))

    waited = to_s >= from_s
    at_once = waited & (from_s <= begin) & (to_s <= following)
    later = np.flatnonzero(waited & ~at_once)
    lasts = np.flatnonzero(is_last | (np.diff(step, append=-2) != 0))
    marked = _marked(ops, "end_ns", process[lasts], step[lasts])
    marked = marked.clip(begin[lasts], following[lasts])
    if len(later):
        # A host that runs ahead of its GPU marks the end before the step's last waits.
        wait = last_until(process[later], to_s[later], process[lasts], following[lasts])
        marked = np.maximum(marked, np.where(wait >= 0, to_s[later[wait]], -np.inf))

    # A wait stands where it ends, as the rank may launch more on other streams until then.
    others = np.concatenate([later, lasts])
    at = np.concatenate([to_s[later], np.fmin(marked, following[lasts])])
    order = _merged(process, following, others, at)
    since = np.concatenate([np.where(at_once, from_s, begin), from_s[later], marked])[order]
    until = np.concatenate([np.where(at_once, to_s, begin), to_s[later], marked])[order]
    launches, rows = order < len(process), np.append(np.arange(len(process)), others)[order]
    waits = np.concatenate([at_once, np.ones(len(later), np.bool_), np.zeros(len(lasts), np.bool_)])
    waits = waits[order]
    del order, apart, begin, from_s, to_s, following  # this is the peak of a window's memory
    process, step = process[rows], step[np.cumsum(launches) - 1]

    unmarked = np.isnan(until)
    until[unmarked], since[unmarked] = -np.inf, np.inf
    free_since = latest_earlier(process, until)
    opens = np.flatnonzero((np.diff(process, prepend=-1) != 0) | (np.diff(step, prepend=-2) > 1))
    started = np.minimum(_marked(ops, "start_ns", process[opens], step[opens]), since[opens])
    free_since[opens] = np.where(np.isnan(started), free_since[opens], started)
    idle_from = np.minimum(since, -latest_earlier(-process[::-1], -since[::-1])[::-1])
    work_s = np.where(unmarked, 0, np.maximum(idle_from - free_since, 0))
    work_s[np.isinf(work_s)] = np.nan
    until = np.maximum(until, free_since)
    return Actions(launched[rows], process, step, launches, waits, free_since, work_s, until)


def free_ns_of(ops: Ops, actions: Actions) -> Integers:
    """Each action's `free_since` on its own rank's clock, which its phases are on."""
    launch_ns, start_ns = (
        ops.events.columns[name].take(actions.event) for name in ("launch_ns", "start_ns")
    )
    before_s = ops.times.begin[actions.event] - actions.free_since
    before_ns = np.nan_to_num(1e9 * before_s, posinf=0, neginf=0).astype(np.int64)
    return np.where(start_ns.valid, start_ns.values, launch_ns.values) - before_ns


def _merged(process: Integers, following: Floats, after: Integers, at: Floats) -> Integers:
    """The order of the launches, which are sorted, and of other actions, which count on from them.

    Each of those comes `after` a launch, and nearly always before the one that follows it.
    """
    after = after.copy()
    if len(overtaken := np.flatnonzero(at > following[after])):
        wanted = paired(process[after[overtaken]], at[overtaken])
        after[overtaken] = paired(process, following).searchsorted(wanted)
    others = np.lexsort((at, after))
    return np.insert(np.arange(len(process)), after[others] + 1, len(process) + others)


def _marked(ops: Ops, name: str, process: Integers, step: Integers) -> Floats:
    """When these ranks marked the start or the end of these steps; NaN if they didn't."""
    boundaries = ops.steps.boundaries
    if not ops.steps.is_marked or not len(boundaries.step):
        return np.full(len(process), np.nan)
    rows = boundaries.find(process, step)
    marked_ns = getattr(boundaries, name)[rows]
    column = Column(marked_ns, (rows >= 0) & (marked_ns != UNKNOWN_NS))
    return ops.clocks.align(ops.events.arrays.clocks[process], column)[0]
