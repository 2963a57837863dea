"""Where a run's events are kept until an analysis asks for some of them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from commlens.record import layout
from commlens.record.column import Column, Integers
from commlens.record.launches import FLAG_COLUMNS, TEXT_COLUMNS, Launches
from commlens.record.zones import LONGEST_STRIDE
from commlens.tables.schemas import LAUNCH_SCHEMA

Excerpt = Callable[[], Launches]
"""Fetches some events. It can be pickled, and called on another machine."""

NO_BOUND = 2**48  # above any event's number
_NAMES = {"status": layout.STATUSES, "timing": layout.TIMINGS}


class SparseIndex(NamedTuple):
    """The numbers and launches of some of a process's events, evenly spread from its first."""

    events: int
    numbers: Integers
    launch_ns: Integers

    @classmethod
    def stride(cls, events: int) -> int:
        """About 256 entries, but dense enough to cut a long run finely, and never every event."""
        return min(max(events // 256, 4), LONGEST_STRIDE)


class Store(Protocol):
    """Holds a run's events, in memory or in their files, and gives them out in parts."""

    @property
    def index(self) -> Sequence[SparseIndex]:
        """An index of each process's events, from which a run is cut into parts."""

    def excerpt(self, lows: Integers, highs: Integers) -> Excerpt:
        """Each process's events from its low number up to, and without, its high one."""

    def frame(self) -> pl.DataFrame:
        """All events, with the columns of `LAUNCH_SCHEMA`."""


class FrameStore:
    """Events that are in memory as a table."""

    def __init__(self, launches: pl.DataFrame, ranks: Sequence[int]) -> None:
        self._launches = launches
        self._ranks = ranks

    @functools.cached_property
    def _firsts(self) -> list[int]:
        firsts: list[int] = self._launches["process"].to_numpy().searchsorted(self._ranks).tolist()
        return [*firsts, len(self._launches)]

    def _by_process(self, name: str) -> list[Integers]:
        return np.split(self._launches[name].to_numpy(), self._firsts[1:-1])

    @functools.cached_property
    def index(self) -> Sequence[SparseIndex]:
        columns = zip(self._by_process("number"), self._by_process("launch_ns"), strict=True)
        return [
            SparseIndex(len(pair[0]), *(each[:: SparseIndex.stride(len(each))] for each in pair))
            for pair in columns
        ]

    def excerpt(self, lows: Integers, highs: Integers) -> Excerpt:
        bounds = zip(self._firsts, self._by_process("number"), lows, highs, strict=False)
        rows = [first + np.arange(*own.searchsorted(pair)) for first, own, *pair in bounds]
        return functools.partial(launches_of, self._launches[np.concatenate(rows)])

    def frame(self) -> pl.DataFrame:
        return self._launches


def launches_of(frame: pl.DataFrame) -> Launches:
    texts = pl.concat([frame[name] for name in TEXT_COLUMNS]).drop_nulls().unique().to_list()

    def column(values: pl.Series) -> Column:
        if values.dtype == pl.String:
            values = values.cast(pl.Enum(_NAMES.get(values.name, texts))).to_physical()
        return Column(
            values.cast(pl.Int64).fill_null(0).to_numpy(), values.is_not_null().to_numpy()
        )

    return Launches({values.name: column(values) for values in frame}, texts)


def frame_of_launches(launches: Launches) -> pl.DataFrame:
    def series(name: str, column: Column) -> pl.Series:
        is_text = name in _NAMES or name in TEXT_COLUMNS
        if len(column.valid) and not column.valid.any():  # so that no memory is touched
            return pl.Series(name, dtype=LAUNCH_SCHEMA[name]).clear(len(column.valid))
        values = pl.Series(name, column.values)
        values = values if column.valid.all() else values.set(pl.Series(~column.valid), None)
        if is_text:
            return pl.Series(name, _NAMES.get(name, launches.texts), pl.String).gather(values)
        return values.cast(pl.Boolean) if name in FLAG_COLUMNS else values

    return pl.DataFrame([series(*item) for item in launches.columns.items()])
