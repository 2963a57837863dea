"""Turns the calls of records into a table, with each part that they share parsed once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.record.calls import Arguments, Call, Caller, CallGroup
from commlens.record.column import Integers
from commlens.tables.schemas import CALL_SCHEMA, frame_of

_PARTS = Arguments, CallGroup, Caller


class CallRows(NamedTuple):
    """One part of some calls."""

    distinct: list[object]
    rows: Integers  # by call, its place among those


def rows_of(calls: Sequence[Call]) -> list[CallRows]:
    """Returns each of their three parts."""
    parts = []
    for place in range(len(_PARTS)):
        distinct: dict[object, int] = {}
        rows = [distinct.setdefault(call[place], len(distinct)) for call in calls]
        parts.append(CallRows(list(distinct), np.array(rows, np.int64)))
    return parts


class _PartTable:
    """The values that one part of a call takes, and which of them each call has."""

    def __init__(self, names: Sequence[str]) -> None:
        self._values = pl.DataFrame(schema={name: CALL_SCHEMA[name] for name in names})
        self._rows: list[Integers] = []
        # Ranks mostly repeat the calls of those just before, so older batches are forgotten.
        self._last_rows: dict[object, int] = {}

    def add(self, batch: CallRows) -> None:
        fresh = [each for each in batch.distinct if each not in self._last_rows]
        known = self._last_rows | dict(zip(fresh, itertools.count(len(self._values))))
        self._last_rows = {each: known[each] for each in batch.distinct}
        self._rows.append(np.fromiter(self._last_rows.values(), np.int64)[batch.rows])
        self._values.vstack(frame_of(fresh, self._values.schema), in_place=True)

    def columns(self) -> Iterator[pl.Series]:
        self._last_rows.clear()
        rows = pl.Series(np.concatenate(self._rows), dtype=pl.get_index_type())
        for column in self._values:
            is_null = column.null_count() == len(column)  # and then it takes no memory
            yield column.clear(len(rows)) if is_null else column.rechunk().gather(rows)


class CallTable:
    """Collects the calls of each batch of records, in their order."""

    def __init__(self) -> None:
        self._parts = [_PartTable(kind.__struct_fields__) for kind in _PARTS]

    def add(self, batch: Sequence[CallRows]) -> None:
        for part, rows in zip(self._parts, batch, strict=True):
            part.add(rows)

    def frame(self) -> pl.DataFrame:
        columns = {each.name: each for part in self._parts for each in part.columns()}
        return pl.DataFrame([columns[name] for name in CALL_SCHEMA])
