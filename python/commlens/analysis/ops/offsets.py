"""Bounds the offsets between clocks, from events that must have come in a certain order.

If a start S on clock a must come before an end E on clock b, then offset b is at most offset a
plus E - S. Shortest paths through such inequalities give the tightest bounds, also between clocks
that never met. They are found for many instants at once, the knots: an inequality counts at its
nearest knot, loosened by what a clock can have drifted in between.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from commlens.analysis.arrays import Flags, Floats, Groups, Integers, coalesce, known

# A quartz clock drifts by under 200 ppm, and one that NTP or a hypervisor corrects by more. The
# first that the events allow is assumed.
DRIFT_LIMITS = (200e-6, 2000e-6)
_KNOT_SPACING_S = 0.1  # a clock drifts by at most 20 us in this time
_MAX_CELLS = 500_000  # knots times clocks, which keeps each array to 4 MB
_MAX_HOPS = 300  # more than the deepest pipeline has stages. Fewer only leave bounds wider
# Ends are compared over enough ops for a median, in no more blocks than a slow drift needs.
_BLOCK_OPS, _MAX_BLOCKS = 20, 256
TIGHT_S = 0.001  # bounds this close need no second opinion, since ends differ by as much
TIGHT_ENGINE_S = 5e-6  # but an inference engine's own kernels end within microseconds of each other


class Orders(NamedTuple):
    """A row for each match and clock, by match. Each start of a match precedes each of its ends."""

    match: Integers
    clock: Integers
    start_s: Floats  # either may be NaN
    end_s: Floats

    def where(self, wanted: Flags) -> "Orders":
        return self if wanted.all() else Orders._make(column[wanted] for column in self)


@dataclass(frozen=True)
class Offsets:
    """The offset of each clock from clock 0, over the run.

    The rows of a clock that isn't known have an infinite error.
    """

    knots_s: Floats  # on clock 0; an odd number, evenly spread over the run
    offsets_s: Floats  # by clock and knot
    errors_s: Floats  # at most
    likely_errors_s: Floats  # by clock
    drift_limit: float = 0

    @classmethod
    def unknown(cls, clocks: int) -> "Offsets":
        errors_s = np.full((clocks, 1), np.inf)
        errors_s[0] = 0
        return cls(np.zeros(1), np.zeros((clocks, 1)), errors_s, errors_s[:, 0])

    def at(self, clock: Integers, local_s: Floats) -> Floats:
        last = len(self.knots_s) - 1
        if last == 0:
            return np.zeros(len(clock))
        position = local_s - (self.offsets_s[:, last // 2] + self.knots_s[0]).take(clock)
        position *= last / (self.knots_s[-1] - self.knots_s[0])
        np.fmin(np.fmax(position, 0, out=position), last, out=position)
        before = position.astype(np.int64)
        position -= before
        before += clock * (last + 1)
        slopes_s = np.diff(self.offsets_s, append=self.offsets_s[:, -1:])
        position *= slopes_s.take(before)
        position += self.offsets_s.take(before)
        return np.asarray(position)


def solve(orders: Orders, clocks: int, tight_s: float = TIGHT_S) -> Offsets:
    # Good enough to say which knot an event is near.
    rough_s, matches = np.nan_to_num(offsets_by_ends(orders, clocks)), Groups.of(orders.match)
    at_s = matches.min(coalesce(orders.end_s - rough_s[orders.clock], np.inf))[matches.ids]
    orders = orders._replace(match=matches.ids).where(has_end := at_s < np.inf)
    if not has_end.any():
        return Offsets.unknown(clocks)

    at_s, rough_s = at_s[has_end], rough_s[orders.clock]
    spans = min(np.ptp(at_s) / _KNOT_SPACING_S, _MAX_CELLS / clocks)
    knots_s = np.linspace(at_s.min(), at_s.max() + 1e-6, int(spans) // 2 * 2 + 3)
    spacing_s = knots_s[1] - knots_s[0]
    knot = np.rint((at_s - knots_s[0]) / spacing_s).astype(np.int64).clip(0, len(knots_s) - 1)
    cell, match = orders.clock * len(knots_s) + knot, orders.match
    start_s, end_s = coalesce(orders.start_s, -np.inf), coalesce(orders.end_s, np.inf)

    for drift in DRIFT_LIMITS:
        earliest_s = start_s - drift * np.abs(start_s - rough_s - knots_s[knot])
        latest_s = end_s + drift * np.abs(end_s - rough_s - knots_s[knot])
        ramp_s = drift * (knots_s - knots_s[0])
        upper_s = _upper_bounds(earliest_s, latest_s, match, cell, clocks, ramp_s)
        lower_s = -_upper_bounds(-latest_s, -earliest_s, match, cell, clocks, ramp_s)
        if np.all(lower_s <= upper_s + 1e-9):
            return _fit(orders, at_s, knots_s, lower_s, upper_s, drift, tight_s)
    return Offsets.unknown(clocks)


def offsets_by_ends(orders: Orders, clocks: int) -> Floats:
    """Each clock minus clock 0, from the times at which each saw the matches end.

    That needs few ops, but has no bound on its error. NaN for a clock that no match ties to 0.
    """
    times_s = coalesce(orders.end_s, orders.start_s)
    orders = orders._replace(end_s=times_s).where(known(times_s))
    return _align_ends(orders, orders.clock, np.arange(clocks) == 0)[0]


def _align_ends(ends: Orders, node: Integers, is_anchor: Flags) -> tuple[Floats, Floats]:
    """Goes out from the anchors, and gives each node the offset that makes its ends most alike.

    A node is a clock, over some of the run. Returns the offsets, or NaN, and for the rows that
    gave one, when their matches ended on the anchors' clock.
    """
    offsets_s, agreed_s = np.where(is_anchor, 0, np.nan), np.full(len(node), np.nan)
    left, matches = np.arange(len(node)), ends.match.max(initial=0) + 1
    while (is_found := known(offsets_s)[node[left]]).any():
        found, left = left[is_found], left[~is_found]
        met, at_s = Groups.of(ends.match[found]), np.full(matches, np.nan)
        at_s[met.one_of(ends.match[found])] = met.median(ends.end_s[found] - offsets_s[node[found]])
        reached = left[known(at_s)[ends.match[left]]]
        agreed_s[reached], nodes = at_s[ends.match[reached]], Groups.of(node[reached])
        offsets_s[nodes.one_of(node[reached])] = nodes.median(
            ends.end_s[reached] - agreed_s[reached]
        )
    return offsets_s, agreed_s


def _fit(
    orders: Orders,
    at_s: Floats,
    knots_s: Floats,
    lower_s: Floats,
    upper_s: Floats,
    drift: float,
    tight_s: float,
) -> Offsets:
    """The middle of the bounds, unless they are wide and the ends of collectives say better.

    A rank that is always late by a second could, for all that the order shows, be on time with a
    clock that is a second off. But then it would also leave each collective a second early.
    """
    bounded = np.isfinite(upper_s - lower_s)
    offsets_s = (np.where(bounded, upper_s, 0) + np.where(bounded, lower_s, 0)) / 2
    likely_errors_s = np.median(np.maximum(upper_s - lower_s, 0), axis=1) / 2

    if (np.isfinite(likely_errors_s) & (likely_errors_s > tight_s)).any():
        middle = Offsets(knots_s, offsets_s, upper_s - offsets_s, likely_errors_s.copy())
        for clock, spread_s, by_ends_s in _by_ends(orders, at_s, middle, tight_s):
            if spread_s < likely_errors_s[clock] < np.inf:
                offsets_s[clock] = by_ends_s.clip(lower_s[clock], upper_s[clock])
                likely_errors_s[clock] = spread_s
    errors_s = np.maximum(upper_s - offsets_s, offsets_s - lower_s)
    return Offsets(knots_s, offsets_s, errors_s, likely_errors_s, drift)


def _by_ends(
    orders: Orders, at_s: Floats, middle: Offsets, tight_s: float
) -> Iterator[tuple[int, float, Floats]]:
    """Each clock, how far off it then likely is, and the offsets that make its ends most alike.

    Collectives tie clocks into sets, such as a pipeline's stages. Each follows its surest clock.
    """
    knots_s, ends = middle.knots_s, orders.where(has_end := known(orders.end_s))
    blocks = np.clip(np.count_nonzero(ends.clock == 0) // _BLOCK_OPS, 1, _MAX_BLOCKS)
    block = ((at_s[has_end] - knots_s[0]) / (knots_s[-1] - knots_s[0]) * blocks).astype(np.int64)
    anchor = _surest_tied(ends, middle.likely_errors_s)
    is_anchor = anchor == np.arange(len(anchor))
    ends_s = ends.end_s - is_anchor[ends.clock] * middle.at(ends.clock, ends.end_s)
    nodes = Groups.of(ends.clock, block)
    clock = nodes.one_of(ends.clock)
    found_s, agreed_s = _align_ends(ends._replace(end_s=ends_s), nodes.ids, is_anchor[clock])

    rows = np.flatnonzero(known(agreed_s))
    node, agreed_s = nodes.ids[rows], agreed_s[rows]
    aligned = Groups.of(node)
    deviations_s = aligned.median(np.abs(ends_s[rows] - agreed_s - found_s[node]))
    node, times_s = aligned.one_of(node), aligned.median(agreed_s)
    clocks, order = Groups.of(clock[node]), np.lexsort((times_s, clock[node]))
    spreads_s = (3 * clocks.median(deviations_s)).clip(tight_s)
    for spread_s, own in zip(spreads_s, np.split(order, np.cumsum(clocks.sizes)), strict=False):
        number = clock[node[own[0]]]
        offsets_s = np.interp(knots_s, times_s[own], found_s[node[own]])
        yield number, middle.likely_errors_s[anchor[number]] + spread_s, offsets_s


def _surest_tied(ends: Orders, errors_s: Floats) -> Integers:
    """By clock, the one with the least error that a chain of matches leads to."""
    order, matches = np.argsort(errors_s, kind="stable"), Groups.of(ends.match)
    place = np.argsort(order)
    while ((best := matches.min(place[ends.clock])[matches.ids]) < place[ends.clock]).any():
        np.minimum.at(place, ends.clock, best)
    return order[place]


def _upper_bounds(
    start_s: Floats,
    end_s: Floats,
    match: Integers,
    cell: Integers,
    clocks: int,
    ramp_s: Floats,
) -> Floats:
    """Bellman-Ford. Every round's bounds hold. Clock 0's fall below zero on a contradiction."""
    bounds_s = np.full((clocks, len(ramp_s)), np.inf)
    bounds_s[0] = 0
    for _ in range(_MAX_HOPS):
        last_start_s = np.full(match[-1] + 1, -np.inf)
        np.maximum.at(last_start_s, match, start_s - bounds_s.take(cell))
        tighter_s = bounds_s.copy()
        np.minimum.at(tighter_s.ravel(), cell, end_s - last_start_s.take(match))
        forward_s = np.minimum.accumulate(tighter_s - ramp_s, axis=1) + ramp_s
        tighter_s = np.minimum.accumulate((forward_s + ramp_s)[:, ::-1], axis=1)[:, ::-1] - ramp_s
        if tighter_s[0].min() < -1e-6 or np.all(tighter_s >= bounds_s - 1e-7):
            return np.asarray(tighter_s)
        tighter_s[0] = 0
        bounds_s = tighter_s
    return bounds_s
