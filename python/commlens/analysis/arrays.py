"""Grouping and ordering of NumPy arrays, in which NaN stands for null.

This is for the work per event, where one grouping serves many columns. On a window of 320,000
events, grouping once and taking eight maxima takes 18 ms here, and 85 ms with Polars' `over`.
Smaller tables are grouped with Polars.
"""

from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
Pairs = NDArray[np.complex128]

_LONG_RUN = 8  # rows, from which summing a run at a time beats scattering them
_TABLE_ROWS = 8  # for each key, up to which a table of all possible keys beats sorting
_LONG_KEY = 500  # rows, from which a call for each key pays


class Groups:
    """Rows with equal keys. The groups are numbered from 0, in the order of the keys."""

    def __init__(self, ids: Integers, count: int) -> None:
        self.ids, self.count = ids, count

    @classmethod
    def of(cls, *keys: NDArray[Any]) -> "Groups":
        """Without hashing, and without sorting where the keys lie close together."""
        rows = len(keys[0])
        ids, span, table = np.zeros(rows, np.int64), 1, _TABLE_ROWS * rows + 4096
        for key in keys if rows else ():
            low, high = int(key.min()), int(key.max())
            if 1 < span <= table < span * (high - low + 1) or span * rows >= 2**62:
                ids, span = _renumbered(ids, span, table)
            if span * (high - low + 1) >= 2**62:
                distinct, key = np.unique(key, return_inverse=True)
                low, high = 0, len(distinct) - 1
            if high > low:
                if span == 1:
                    ids = np.subtract(key, low, dtype=np.int64, casting="unsafe")
                else:
                    ids *= high - low + 1
                    ids += key.astype(np.int64, copy=False)
                    ids -= low
                span *= high - low + 1
        return cls(*_renumbered(ids, span, table))

    @cached_property
    def sizes(self) -> Integers:
        return np.bincount(self.ids, minlength=self.count)

    @cached_property
    def firsts(self) -> Integers:
        """The first row of each."""
        firsts = np.full(self.count, len(self.ids))
        np.minimum.at(firsts, self.ids, np.arange(len(self.ids)))
        return firsts

    def sum(self, values: NDArray[Any]) -> Floats:
        if values.dtype == np.bool_:
            return np.bincount(self.ids.compress(values), minlength=self.count).astype(np.float64)
        return np.bincount(self.ids, values, self.count).astype(np.float64, copy=False)

    def one_of(self, values: NDArray[Any]) -> NDArray[Any]:
        """A value of each group."""
        results = np.zeros(self.count, values.dtype)
        results[self.ids] = values
        return results

    def max(self, values: NDArray[Any]) -> NDArray[Any]:
        """The values may not be NaN."""
        return self._reduce(np.maximum, values)

    def min(self, values: NDArray[Any]) -> NDArray[Any]:
        return self._reduce(np.minimum, values)

    def median(self, values: Floats) -> Floats:
        """The values may not be NaN."""
        order, bits = np.argsort(values), len(values).bit_length()
        keys = np.sort(self.ids[order] << bits | np.arange(len(values)))
        firsts = np.cumsum(self.sizes) - self.sizes
        middle = keys[firsts + np.stack([self.sizes - 1, self.sizes]) // 2]
        return np.asarray(values[order[middle & 2**bits - 1]].mean(axis=0))

    def argmax(self, values: NDArray[Any]) -> Integers:
        """A row that has the group's largest value."""
        rows = np.flatnonzero(values == self.max(values).take(self.ids))
        found = np.zeros(self.count, np.int64)
        found[self.ids[rows]] = rows
        return found

    def _reduce(self, function: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        results = self.one_of(values)
        function.at(results, self.ids, values)
        return results


class Runs(Groups):
    """Groups of rows that mostly come one after the other, and so are summed a run at a time."""

    @classmethod
    def of(cls, *keys: NDArray[Any]) -> Groups:
        opens = np.zeros(len(keys[0]), np.bool_)
        opens[:1] = True
        for key in keys:
            opens[1:] |= key[1:] != key[:-1]
        starts = np.flatnonzero(opens)
        if _LONG_RUN * len(starts) >= len(opens):
            return Groups.of(*keys)
        return cls(starts, len(opens), Groups.of(*(key[starts] for key in keys)))

    def __init__(self, starts: Integers, rows: int, runs: Groups) -> None:
        lengths = np.diff(starts, append=rows)
        super().__init__(np.repeat(runs.ids, lengths), runs.count)
        self._starts, self._runs = starts, runs
        self.firsts, self.sizes = starts[runs.firsts], runs.sum(lengths).astype(np.int64)

    def sum(self, values: NDArray[Any]) -> Floats:
        return self._runs.sum(np.add.reduceat(values, self._starts, dtype=np.float64))

    def _reduce(self, function: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        return self._runs._reduce(function, function.reduceat(values, self._starts))


def _renumbered(ids: Integers, span: int, table: int) -> tuple[Integers, int]:
    if span > table:
        distinct, ids = np.unique(ids, return_inverse=True)
        return ids, len(distinct)
    present = np.zeros(span, np.bool_)
    present[ids] = True
    used = np.flatnonzero(present)
    if len(used) == span:
        return ids, span
    numbers = np.empty(span, np.int64)
    numbers[used] = np.arange(len(used))
    return numbers.take(ids), len(used)


def known(values: Floats) -> Flags:
    return ~np.isnan(values)


def coalesce(values: Floats, otherwise: Floats | float) -> Floats:
    """It may return `values` itself."""
    unknown = np.isnan(values)
    return np.where(unknown, otherwise, values) if unknown.any() else values


def only(wanted: Flags, values: NDArray[Any]) -> Floats:
    """It may return `values` itself."""
    if wanted.all():
        return values.astype(np.float64, copy=False)
    return np.where(wanted, values, np.nan)


def scattered(length: int, rows: Integers, values: NDArray[Any], fill: float = np.nan) -> Floats:
    result = np.full(length, fill, np.float64)
    result[rows] = values
    return result


def paired(key: Integers, values: Floats) -> Pairs:
    """NumPy sorts and searches complex numbers by one part, and then by the other."""
    pairs = np.empty(len(key), np.complex128)
    pairs.real, pairs.imag = key, values
    return pairs


def stable_order(key: Integers) -> Integers:
    """A stable order. NumPy has a radix sort for 16 bits."""
    small = len(key) and key.max() < 2**16
    return np.argsort(key.astype(np.uint16) if small else key, kind="stable")


def in_order(key: Integers, times: Floats) -> Integers | slice:
    """By key and time, which is quick where each key's times are nearly in order."""
    order: Integers | slice = slice(None) if (key[1:] >= key[:-1]).all() else stable_order(key)
    key, times = key[order], times[order]
    if ((times[1:] >= times[:-1]) | (key[1:] != key[:-1])).all():
        return order
    finer = np.argsort(paired(key, times), kind="stable")
    return finer if isinstance(order, slice) else order[finer]


def latest_earlier(key: Integers, ends: Floats) -> Floats:
    """How far the earlier rows of each row's key reach; -inf for its first. Takes sorted keys."""
    opens = key[1:] != key[:-1]
    if not ((ends[1:] >= ends[:-1]) | opens).all():
        bounds = np.flatnonzero(opens) + 1
        if len(bounds) < len(key) // _LONG_KEY:
            ends = np.concatenate(list(map(np.fmax.accumulate, np.split(ends, bounds))))
        else:
            ends = np.maximum.accumulate(paired(key, ends)).imag
    reach = np.empty(len(ends))
    reach[1:] = ends[:-1]
    reach[:1] = reach[1:][opens] = -np.inf
    return reach


def _searched(
    key: Integers, times: Floats, asked_key: Integers, asked: Floats, side: Literal["left", "right"]
) -> Integers:
    """Where each asked key and time belongs among some that are in order."""
    bounds = np.flatnonzero(asked_key[1:] != asked_key[:-1]) + 1
    if not len(asked) or len(bounds) >= (len(key) + len(asked)) // _LONG_KEY:
        return paired(key, times).searchsorted(paired(asked_key, asked), side)
    keys = asked_key[np.append(0, bounds)]
    lows, highs = key.searchsorted(keys), key.searchsorted(keys, "right")
    runs = zip(lows, highs, np.split(asked, bounds), strict=True)
    found = [low + times[low:high].searchsorted(own, side) for low, high, own in runs]
    return np.concatenate(found)


def last_until(key: Integers, times: Floats, asked_key: Integers, asked: Floats) -> Integers:
    """For each time that is asked, the latest row of its key that is no later; or -1."""
    order = in_order(key, times)
    found = _searched(key[order], times[order], asked_key, asked, "right") - 1
    rows = found if isinstance(order, slice) else order[found]
    return np.where((found >= 0) & (key[rows] == asked_key), rows, -1)


def non_overlapping_duration(key: Integers, start: Floats, end: Floats) -> Floats:
    """How much of each interval the earlier ones of its key leave uncovered; 0 for a null one.

    So a sum is a union's length.
    """
    count, lasts = len(key), end > start
    rows = None if lasts.all() else np.flatnonzero(lasts)
    if rows is not None:
        key, start, end = key.take(rows), start.take(rows), end.take(rows)
    if not isinstance(order := in_order(key, start), slice):
        key, start, end = key.take(order), start.take(order), end.take(order)
        rows = order if rows is None else rows.take(order)
    fresh = latest_earlier(key, end)
    np.subtract(end, np.maximum(start, fresh, out=fresh), out=fresh)
    np.maximum(fresh, 0, out=fresh)
    return fresh if rows is None else scattered(count, rows, fresh, 0)


def hashed(values: NDArray[Any]) -> Integers:
    """24 bits each, so that a sum stands for a multiset, and is exact in a float."""
    mixed = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray(mixed >> np.uint64(40), np.int64)


def tally(keys: Integers) -> tuple[Integers, Integers]:
    """The distinct keys in order, and how often each occurs. None may be negative."""
    if not len(keys) or keys.max() > _TABLE_ROWS * len(keys):
        return np.unique(keys, return_counts=True)
    counts = np.bincount(keys)
    return (distinct := np.flatnonzero(counts)), counts[distinct]


def mode(values: Integers) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])


def in_runs(flags: Flags, length: int) -> Flags:
    """Those that are among `length` or more in a row, down each column."""
    found = np.zeros_like(flags)
    if length <= len(flags):
        counts = np.cumsum(np.insert(flags, 0, False, axis=0), axis=0, dtype=np.int32)
        starts = counts[length:] - counts[:-length] == length
        for offset in range(length):
            found[offset : offset + len(starts)] |= starts
    return found


def covered(
    key: Integers, end: Floats, fresh: Floats, asked_key: Integers, low: Floats, high: Floats
) -> Floats:
    """How much of each asked span the intervals of its key cover, counting overlaps once."""
    rows = np.flatnonzero(fresh > 0)
    if not len(rows):
        return np.zeros(len(low))
    rows = rows[in_order(key.take(rows), end.take(rows))]
    key, end, fresh = key.take(rows), end.take(rows), fresh.take(rows)
    sums = np.append(0, np.cumsum(fresh))

    def until(time: Floats) -> Floats:
        following = _searched(key, end, asked_key, time, "left")
        row = following.clip(max=len(key) - 1)
        is_ours = (following < len(key)) & (key[row] == asked_key)
        return np.asarray(sums[following] + ((time - end[row] + fresh[row]) * is_ours).clip(0))

    return (until(high) - until(low)).clip(0)
