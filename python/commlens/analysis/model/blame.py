"""Follows exposed waiting back to the rank where it began."""

import itertools

import numpy as np

from commlens.analysis.arrays import (
    Floats,
    Integers,
    by_lane,
    coalesce,
    in_order,
    latest_earlier,
    scattered,
)
from commlens.analysis.timeline.building import Timeline

_MAX_HOPS = 256


def trace_blame(timeline: Timeline) -> Floats:
    """Per event, the seconds that others were blocked because its rank came late to it.

    A wait is charged to the rank that came last. But as far as that rank had itself waited more
    than the waiter since the two last met, the charge passes on to those waits.
    """
    events, blocking = timeline.events, timeline.blocking
    waits = np.flatnonzero(blocking.exposed_s > 0)
    clock, late_clock = timeline.clock[waits], timeline.clock[timeline.phases.late[waits]]
    error_s = timeline.clocks.errors_s(clock) + timeline.clocks.errors_s(late_clock)
    waits = waits[(clock == late_clock) | (timeline.phases.wait_s[waits] > error_s)]
    if not len(waits):
        return np.zeros(len(events))
    waits = waits[in_order(events.slot[waits], blocking.held_from[waits])]

    exposed_s, late = blocking.exposed_s[waits], timeline.phases.late[waits]
    firsts, lasts = _waits_since_meeting(timeline, waits)
    own, theirs = (firsts[waits], lasts[waits]), (firsts[late], lasts[late])

    def total(values: Floats, first: Integers, last: Integers) -> Floats:
        sums = np.concatenate([[0], np.cumsum(values)])
        return np.asarray(sums[last] - sums[first])

    inherited_s = total(exposed_s, *theirs) - total(exposed_s, *own)
    # Squared, so that one real delay isn't diluted among the many small waits of jitter.
    weights = exposed_s**2
    upstream = total(weights, *theirs)
    passed = np.where(upstream > 1e-10, np.clip(inherited_s / exposed_s, 0, 1), 0)
    passing = np.flatnonzero(passed)
    passed_per_weight = passed[passing] / upstream[passing]
    first, last = theirs[0][passing], theirs[1][passing]

    def spread(charge_s: Floats, first: Integers, last: Integers, weights: Floats) -> Floats:
        """What waits get of the passing ones' charges, each of which goes to a range of them."""
        edges = np.bincount(first, charge_s * passed_per_weight, len(weights) + 1)
        edges -= np.bincount(last, charge_s * passed_per_weight, len(weights) + 1)
        return np.asarray(np.maximum(np.cumsum(edges[:-1]), 0) * weights)

    # Only the waits that pass something on take part in the hops.
    before = np.concatenate([[0], np.cumsum(passed > 0)])
    among_passing = before[first], before[last], weights[passing]
    charge_s, charged_s = exposed_s[passing], np.zeros(len(passing))
    negligible_s = 1e-4 * exposed_s.sum()
    for _ in range(_MAX_HOPS):
        charged_s += charge_s
        charge_s = spread(charge_s, *among_passing)
        if charge_s.sum() < negligible_s:
            break
    kept_s = (exposed_s + spread(charged_s, first, last, weights)) * (1 - passed)
    return np.bincount(late, kept_s, len(events)).astype(np.float64, copy=False)


def _waits_since_meeting(timeline: Timeline, waits: Integers) -> tuple[Integers, Integers]:
    """Per event, the range of `waits` that its process had since it last met these peers."""
    events, begin, held_to = timeline.events, timeline.times.begin, timeline.blocking.held_to
    lanes = events.lanes(
        lambda uses: (
            uses.slot,
            events.calls.group[uses.call],
            uses.peer,
            events.direction(uses.call),
        )
    )
    order = by_lane(lanes.ids)
    lane = lanes.ids[order]
    met = np.where(events.is_message, coalesce(held_to, begin), held_to)[order]
    before = np.maximum.accumulate(np.where(np.isnan(met), -1, np.arange(len(met))))[:-1]
    since = np.where((before >= 0) & (lane[before] == lane[1:]), met[before], -np.inf)
    since = np.minimum(scattered(len(events), order[1:], since, -np.inf), begin)

    times_s, slots = timeline.blocking.held_from[waits], np.arange(len(events.arrays.ranks) + 1)
    firsts, lasts = np.empty((2, len(events)), np.int64)
    bounds = (
        itertools.pairwise(each.searchsorted(slots).tolist())
        for each in (events.slot, events.slot[waits])
    )
    for (low, high), (first, last) in zip(*bounds, strict=True):
        firsts[low:high] = first + times_s[first:last].searchsorted(since[low:high])
        lasts[low:high] = first + times_s[first:last].searchsorted(begin[low:high])
    return firsts, lasts


def hidden_in_bubble(timeline: Timeline) -> Floats:
    """A later stage of a pipeline can idle at the start of a step at no cost to anyone."""
    events, times, operations = timeline.events, timeline.times, timeline.matches.operations
    rows = np.flatnonzero(events.is_message)
    receives = events.calls.receives[events.call[rows]]
    source, slot = np.where(receives, events.peer[rows], -1), events.slot[rows]
    turns = (source[1:] != source[:-1]) & (slot[1:] == slot[:-1]) & receives[1:]
    opens = rows[1:][turns & timeline.matches.matched[rows[1:]]]
    if not len(opens):
        return np.zeros(len(events))
    free_since = latest_earlier(events.slot, np.fmax(times.begin, timeline.blocking.held_to))
    hidden_s = operations.min(times.begin)[operations.ids[opens]] - free_since[opens]
    return scattered(len(events), opens, np.maximum(hidden_s, 0), 0)
