"""Puts every rank's times on one rank's clock."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from commlens.analysis.arrays import Flags, Floats, Groups, Integers, only
from commlens.analysis.ops.calls import RunArrays
from commlens.analysis.ops.events import Events
from commlens.analysis.ops.matching import Matches
from commlens.analysis.ops.offsets import (
    TIGHT_ENGINE_S,
    TIGHT_S,
    Offsets,
    Orders,
    offsets_by_ends,
    solve,
)
from commlens.record.column import Column

_DEVICE_SLACK_S = 100e-6  # a GPU's times were themselves placed on the host's clock
# Pairs of an operation and a clock. More hardly tighten the bounds of a window.
_SAMPLED_PAIRS, _PAIRS_PER_CLOCK = 20_000, 100
_OPS_PER_SEQUENCE = 16  # that are kept in any case, since a rare op may be all that ties two clocks
_FIRST_ROWS = 256  # nearly always show that two columns of times differ


@dataclass(frozen=True)
class Clock:
    """A rank's clock minus the lowest rank's, in the middle of the run. Null if it isn't known."""

    rank: int
    offset_s: float | None
    error_s: float | None
    drift_ppm: float | None
    drift_error_ppm: float | None


class Reading(NamedTuple):
    """The offsets of all clocks from the lowest rank's, as measured at one instant."""

    at_s: float
    offsets_s: Floats
    errors_s: Floats
    drift_limit: float


class Clocks:
    """Converts each rank's recorded times to seconds on one clock.

    `origins_ns` are times on each clock, at about the same instant, to count seconds from.
    Everything is put on the clock `base`. With `sampled`, only some of the ops are asked.
    """

    def __init__(
        self, events: Events, matches: Matches, origins_ns: Integers, base: int, *, sampled: bool
    ) -> None:
        self._origins_ns, self._base = origins_ns, base
        self._numbers = np.arange(len(origins_ns))  # the solver's, where the base is 0
        self._numbers[[0, base]] = base, 0
        self._offsets = Offsets.unknown(1)
        if len(origins_ns) > 1:
            orders = _orders(events, matches, origins_ns, sampled=sampled)
            orders = orders._replace(clock=self._numbers[orders.clock])
            by_engine = events.calls.is_engine_kernel[events.call[matches.linked]].any()
            self._offsets = solve(orders, len(origins_ns), TIGHT_ENGINE_S if by_engine else TIGHT_S)

    def errors_s(self, clock: Integers) -> Floats:
        """How far an aligned time is likely to be off. It can be infinite."""
        return self._offsets.likely_errors_s[self._numbers][clock]

    def align(self, clock: Integers, *columns: Column) -> list[Floats]:
        """In seconds."""
        origins_ns, numbers = self._origins_ns[clock], self._numbers[clock]
        times_s: list[Floats] = []
        for index, column in enumerate(columns):
            # Most moments are also an earlier one: an op starts at its launch, say.
            for earlier, earlier_s in zip(columns[:index], times_s, strict=True):
                if _repeats(column, earlier, slice(_FIRST_ROWS)) and _repeats(column, earlier):
                    times_s.append(only(column.valid, earlier_s))
                    break
            else:
                times_s.append(local_s := _seconds(column, origins_ns))
                if len(self._origins_ns) > 1:
                    local_s -= self._offsets.at(numbers, local_s)
        return times_s

    def readings(self) -> list[Reading]:
        """Early, in the middle and late; none unless the base is the lowest rank's clock."""
        offsets, knots = self._offsets, len(self._offsets.knots_s)
        origins_s = (self._origins_ns - self._origins_ns[0]) / 1e9
        return [
            Reading(
                float(offsets.knots_s[knot]),
                origins_s + offsets.offsets_s[:, knot],
                offsets.errors_s[:, knot].copy(),
                offsets.drift_limit,
            )
            for knot in (knots // 10, knots // 2, ~(knots // 10))
            if self._base == 0 and knots > 1
        ]


def describe_clocks(arrays: RunArrays, readings: Sequence[Reading]) -> tuple[Clock, ...]:
    """For every rank but the lowest."""
    count = int(arrays.clocks.max()) + 1
    at_s, limits = (np.array([each[field] for each in readings]) for field in (0, 3))
    offsets_s, errors_s = (
        np.array([each[field] for each in readings]).reshape(-1, count) for field in (1, 2)
    )

    def figures(clock: int) -> list[float | None]:
        known = np.flatnonzero(np.isfinite(errors_s[:, clock]))
        if clock == 0 or not len(known):
            return [0.0 if clock == 0 else None] * 4
        early, late = known[0], known[-1]
        middle = known[np.abs(at_s[known] - (at_s[early] + at_s[late]) / 2).argmin()]
        offset = [float(each[middle, clock]) for each in (offsets_s, errors_s)]
        span_s, error_s = at_s[late] - at_s[early], errors_s[[early, late], clock].sum()
        if not error_s < limits[known].max() * span_s:  # it tells nothing
            return [*offset, None, None]
        drift_s = offsets_s[late, clock] - offsets_s[early, clock]
        return [*offset, float(1e6 * drift_s / span_s), float(1e6 * error_s / span_s)]

    by_clock = list(map(figures, range(count)))
    pairs = zip(arrays.ranks.tolist(), arrays.clocks.tolist(), strict=True)
    return tuple(Clock(rank, *by_clock[clock]) for rank, clock in pairs)[1:]


def rough_offsets(events: Events, matches: Matches, origins_ns: Integers) -> Floats:
    return offsets_by_ends(_orders(events, matches, origins_ns, sampled=True), len(origins_ns))


def _repeats(column: Column, earlier: Column, rows: slice = slice(None)) -> bool:
    is_same = (column.values[rows] == earlier.values[rows]) & earlier.valid[rows]
    return bool((is_same | ~column.valid[rows]).all())


def _seconds(column: Column, origins_ns: Integers) -> Floats:
    """A float holds them to the nanosecond."""
    seconds = (column.values - origins_ns) / 1e9
    if not column.valid.all():
        seconds[~column.valid] = np.nan
    return seconds


def across_clocks(operations: Groups, clock: Integers) -> Flags:
    """By operation."""
    return operations.sum(clock != clock[operations.firsts][operations.ids]) > 0


def _orders(events: Events, matches: Matches, origins_ns: Integers, *, sampled: bool) -> Orders:
    calls, operations = events.calls, matches.operations
    clock = events.arrays.clocks[events.process_index]
    telling = across_clocks(operations, clock)
    telling &= operations.sum(~(matches.linked & calls.synchronizes[events.call])) == 0
    if sampled:
        wanted = max(_SAMPLED_PAIRS, _PAIRS_PER_CLOCK * len(origins_ns))
        sequence_key = matches.sequences.ids[operations.firsts]
        share = np.maximum(
            wanted / max(operations.sizes[telling].sum(), 1),
            _OPS_PER_SEQUENCE / np.bincount(sequence_key)[sequence_key],
        )
        telling &= np.random.default_rng(0).random(operations.count) < share
    rows = np.flatnonzero(telling[operations.ids])

    call, clock, match = events.call[rows], clock[rows], operations.ids[rows]
    start_s, end_s = (
        _seconds(events.columns[name].take(rows), origins_ns[clock])
        for name in ("start_ns", "end_ns")
    )
    end_s += _DEVICE_SLACK_S * ~calls.on_host[call]
    pairs = Groups.of(match, clock)
    start_s = pairs.max(np.where(calls.is_source[call], start_s, -np.inf))
    end_s = pairs.min(np.where(calls.is_destination[call], end_s, np.inf))
    times_s = only(start_s > -np.inf, start_s), only(end_s < np.inf, end_s)
    return Orders(pairs.one_of(match), pairs.one_of(clock), *times_s)
