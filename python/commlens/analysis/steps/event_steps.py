"""Says which step each event is in."""

import itertools

import numpy as np

from commlens.analysis.arrays import Floats, Integers
from commlens.analysis.ops.clocks import Clocks
from commlens.analysis.ops.events import Events
from commlens.analysis.ops.matching import Matches
from commlens.analysis.steps.run_steps import RunSteps
from commlens.record.column import Column


def steps_of(
    events: Events, matches: Matches, begin: Floats, clocks: Clocks, steps: RunSteps
) -> Integers:
    """-1 for none. Where a rank's own marks leave it open, the lead's decide."""
    own, lead = events.columns["step"], steps.boundaries.rows_of(steps.lead_process)
    if lead.start == lead.stop or own.valid.all():
        return np.where(own.valid, own.values, -1)
    lowest, highest = _by_own_boundaries(events, steps)
    if (lowest == highest).all():
        return lowest
    numbers, ends_ns = (
        steps.boundaries.step[lead],
        np.maximum.accumulate(steps.boundaries.end_ns[lead]),
    )
    clock = np.full(len(numbers), events.arrays.clocks[steps.lead_process])
    [ends] = clocks.align(clock, Column.full(ends_ns))
    place = ends.searchsorted(begin)
    if steps.closing_line is not None:
        place[_closing_late(events, steps.closing_line, place, begin, ends)] -= 1
    by_time = np.append(numbers, numbers[-1] + 1)[place]
    # A rank can enter an op before the lead has left the last step, but it is one op in one step.
    # That holds for a recv that is posted long ahead only if no earlier step's op follows it.
    latest = matches.operations.max(by_time)[matches.operations.ids]
    apart = events.process_index << 40
    in_order = np.minimum.accumulate((latest + apart)[::-1])[::-1] - apart
    ahead = events.is_message | events.future_taken
    by_time = np.where(ahead, np.maximum(by_time, in_order), latest)
    return np.where(own.valid, own.values, by_time.clip(lowest, highest))


def _closing_late(
    events: Events, line: int, place: Integers, begin: Floats, ends: Floats
) -> Integers:
    """The ops that close a step on ranks that come to them just after the lead has left its own."""
    closes = events.calls.line[events.call] == line
    other = np.maximum.accumulate(np.where(closes, 0, np.arange(len(closes))))
    rows = np.flatnonzero(
        closes & (place == place[other] + 1) & (events.process_index == events.process_index[other])
    )
    next_end = np.append(ends, np.inf)[place[rows]]
    return np.extract(begin[rows] - ends[place[rows] - 1] < next_end - begin[rows], rows)


def _by_own_boundaries(events: Events, steps: RunSteps) -> tuple[Integers, Integers]:
    """The first and the last step that each event can be in."""
    lowest, highest = np.zeros(len(events), np.int64), np.full(len(events), 2**62)
    if steps.source != "optimizer":
        return lowest, highest
    boundaries, launch_ns = steps.boundaries, events.columns["launch_ns"].values
    process_indices = np.arange(len(events.arrays.ranks) + 1)
    bounds = (
        itertools.pairwise(each.searchsorted(process_indices).tolist())
        for each in (events.process_index, boundaries.process_index)
    )
    for (low, high), (first, last) in zip(*bounds, strict=True):
        if low < high and first < last:
            numbers = boundaries.step[first:last]
            place = boundaries.end_ns[first:last].searchsorted(launch_ns[low:high])
            lowest[low:high] = np.where(place > 0, numbers[place - 1] + 1, 0)
            highest[low:high] = np.where(place < len(numbers), numbers[place % len(numbers)], 2**62)
    return lowest, highest
