"""Bounds the offsets between clocks, from events that must have come in a certain order.

If a start S on clock a must come before an end E on clock b, then offset b is at most offset a
plus E - S. Shortest paths through such inequalities give the tightest bounds, also between clocks
that never met. They are found for many instants at once, the knots: an inequality counts at its
nearest knot, loosened by what a clock can have drifted in between.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from commlens.analysis.arrays import Floats, Integers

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

    def at(self, clock: NDArray[np.int64], local_s: Floats) -> Floats:
        last = len(self.knots_s) - 1
        if last == 0:
            return np.zeros(len(clock))
        position = local_s - (self.offsets_s[:, last // 2] + self.knots_s[0])[clock]
        position *= last / (self.knots_s[-1] - self.knots_s[0])
        position = np.fmin(np.fmax(position, 0), last)
        before = position.astype(np.int64)
        position -= before
        before += clock * (last + 1)
        slopes_s = np.diff(self.offsets_s, append=self.offsets_s[:, -1:])
        return np.asarray(self.offsets_s.ravel()[before] + position * slopes_s.ravel()[before])


def solve(orders: pl.DataFrame, clocks: int, tight_s: float = TIGHT_S) -> Offsets:
    """`orders` has a row per `match` and `clock`. Each `start` of a match precedes each `end`."""
    # Good enough to say which knot an event is near.
    times = orders.select("match", "clock", block=0, time=pl.coalesce("end", "start"))
    rough = align_times(times).select("clock", rough="offset")
    orders = orders.join(rough, on="clock", how="left")
    orders = orders.with_columns(pl.col("rough").fill_null(0)).sort("match")
    orders = orders.with_columns(at=(pl.col("end") - pl.col("rough")).min().over("match"))
    orders = orders.drop_nulls("at")
    if orders.is_empty():
        return Offsets.unknown(clocks)

    at_s, rough_s = orders["at"].to_numpy(), orders["rough"].to_numpy()
    spans = min(np.ptp(at_s) / _KNOT_SPACING_S, _MAX_CELLS / clocks)
    knots_s = np.linspace(at_s.min(), at_s.max() + 1e-6, int(spans) // 2 * 2 + 3)
    spacing_s = knots_s[1] - knots_s[0]
    knot = np.rint((at_s - knots_s[0]) / spacing_s).astype(np.int64).clip(0, len(knots_s) - 1)
    cell = orders["clock"].to_numpy() * len(knots_s) + knot
    match = orders["match"].rle_id().to_numpy()
    start_s = orders["start"].fill_null(-np.inf).to_numpy()
    end_s = orders["end"].fill_null(np.inf).to_numpy()

    for drift in DRIFT_LIMITS:
        earliest_s = start_s - drift * np.abs(start_s - rough_s - knots_s[knot])
        latest_s = end_s + drift * np.abs(end_s - rough_s - knots_s[knot])
        ramp_s = drift * (knots_s - knots_s[0])
        upper_s = _upper_bounds(earliest_s, latest_s, match, cell, clocks, ramp_s)
        lower_s = -_upper_bounds(-latest_s, -earliest_s, match, cell, clocks, ramp_s)
        if np.all(lower_s <= upper_s + 1e-9):
            return _fit(orders, knots_s, lower_s, upper_s, drift, tight_s)
    return Offsets.unknown(clocks)


def align_times(times: pl.DataFrame, anchors: Sequence[int] = (0,)) -> pl.DataFrame:
    """Per `block` and `clock`, the `offset` that makes the `time`s of a match most alike."""
    node = ["block", "clock"]
    found = times.filter(pl.col("clock").is_in(anchors)).select(node).unique()
    found = found.with_columns(offset=0.0, spread=0.0, at=0.0)
    known = found.clear()
    while not found.is_empty():
        met = times.join(found, on=node).group_by("match")
        at = met.agg(at=(pl.col("time") - pl.col("offset")).median())
        times = times.join(found, on=node, how="anti")
        gap = pl.col("time") - pl.col("at")
        spread = (gap - gap.median()).abs().median()
        reached = times.join(at, on="match").group_by(node)
        found = reached.agg(offset=gap.median(), spread=spread, at=pl.col("at").median())
        known = pl.concat([known, found])
    return known


def _fit(
    orders: pl.DataFrame,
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
    known = np.isfinite(upper_s - lower_s)
    offsets_s = (np.where(known, upper_s, 0) + np.where(known, lower_s, 0)) / 2
    likely_errors_s = np.median(np.maximum(upper_s - lower_s, 0), axis=1) / 2

    if (np.isfinite(likely_errors_s) & (likely_errors_s > tight_s)).any():
        middle = Offsets(knots_s, offsets_s, upper_s - offsets_s, likely_errors_s.copy())
        for clock, spread_s, by_ends_s in _by_ends(orders, middle, tight_s):
            if spread_s < likely_errors_s[clock] < np.inf:
                offsets_s[clock] = by_ends_s.clip(lower_s[clock], upper_s[clock])
                likely_errors_s[clock] = spread_s
    errors_s = np.maximum(upper_s - offsets_s, offsets_s - lower_s)
    return Offsets(knots_s, offsets_s, errors_s, likely_errors_s, drift)


def _by_ends(
    orders: pl.DataFrame, middle: Offsets, tight_s: float
) -> Iterator[tuple[int, float, Floats]]:
    """Each clock, how far off it then likely is, and the offsets that make its ends most alike.

    Collectives tie clocks into sets, such as a pipeline's stages. Each follows its surest clock.
    """
    knots_s = middle.knots_s
    blocks = (pl.col("at").filter(pl.col("clock") == 0).count() // _BLOCK_OPS).clip(1, _MAX_BLOCKS)
    block = ((pl.col("at") - knots_s[0]) / (knots_s[-1] - knots_s[0]) * blocks).cast(
        pl.Int64, strict=False
    )
    ends = orders.drop_nulls("end").select("match", "clock", block=block, time="end")
    clocks, ends_s = ends["clock"].to_numpy(), ends["time"].to_numpy()
    anchor = _surest_tied(ends["match"].rle_id().to_numpy(), clocks, middle.likely_errors_s)
    is_anchor = anchor == np.arange(len(anchor))
    ends = ends.with_columns(time=ends_s - is_anchor[clocks] * middle.at(clocks, ends_s))
    aligned = align_times(ends, np.flatnonzero(is_anchor).tolist())
    spread = (3 * pl.col("spread").median()).clip(tight_s)
    fits = aligned.sort("at").group_by("clock").agg(spread, "at", "offset")
    for clock, spread_s, at_s, found_s in fits.iter_rows():
        offsets_s = np.interp(knots_s, at_s, found_s)
        yield clock, middle.likely_errors_s[anchor[clock]] + spread_s, offsets_s


def _surest_tied(match: NDArray[np.uint32], clock: Integers, errors_s: Floats) -> Integers:
    """By clock, the one with the least error that a chain of matches leads to."""
    order = np.argsort(errors_s, kind="stable")
    place, firsts = np.argsort(order), np.flatnonzero(np.diff(match.astype(np.int64), prepend=-1))
    while ((best := np.minimum.reduceat(place[clock], firsts)[match]) < place[clock]).any():
        np.minimum.at(place, clock, best)
    return order[place]


def _upper_bounds(
    start_s: Floats,
    end_s: Floats,
    match: NDArray[np.uint32],
    cell: NDArray[np.int64],
    clocks: int,
    ramp_s: Floats,
) -> Floats:
    """Bellman-Ford. Every round's bounds hold. Clock 0's fall below zero on a contradiction."""
    firsts = np.flatnonzero(np.diff(match.astype(np.int64), prepend=-1))
    bounds_s = np.full((clocks, len(ramp_s)), np.inf)
    bounds_s[0] = 0
    for _ in range(_MAX_HOPS):
        last_start_s = np.maximum.reduceat(start_s - bounds_s.ravel()[cell], firsts)
        tighter_s = bounds_s.copy()
        np.minimum.at(tighter_s.ravel(), cell, end_s - last_start_s[match])
        forward_s = np.minimum.accumulate(tighter_s - ramp_s, axis=1) + ramp_s
        tighter_s = np.minimum.accumulate((forward_s + ramp_s)[:, ::-1], axis=1)[:, ::-1] - ramp_s
        if tighter_s[0].min() < -1e-6 or np.all(tighter_s >= bounds_s - 1e-7):
            return np.asarray(tighter_s)
        tighter_s[0] = 0
        bounds_s = tighter_s
    return bounds_s
