"""Keeps what was read from files that can't be read in parts, in memory only while it is small."""

import array
import functools
import itertools
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.errors import InputError
from commlens.readers.common import EventBuilder, keyed_frame
from commlens.record.column import Column, Integers
from commlens.record.launches import FLAG_COLUMNS, TEXT_COLUMNS, Launches
from commlens.tables.schemas import CALL_SCHEMA, LAUNCH_SCHEMA
from commlens.tables.store import NO_BOUND, Excerpt, SparseIndex, frame_of_launches, launches_of

_HELD_BYTES = 2**23
_BATCH_EVENTS = 10_000  # as objects, as text and as a frame together, they take about 40 MiB
_NULL = np.iinfo(np.int64).min
_BYTE_COLUMNS = ("status", "timing", *FLAG_COLUMNS)
_ROW_BYTES = 8 * len(LAUNCH_SCHEMA)


class Spool:
    """Bytes that move to a nameless file under TMPDIR once there are many. Any thread may read."""

    def __init__(self, content: bytes = b"") -> None:
        self._file = tempfile.SpooledTemporaryFile(_HELD_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock, self._size = threading.Lock(), 0
        self.add(content)

    def __reduce__(self) -> tuple[type["Spool"], tuple[bytes]]:
        return Spool, (self.read(0, self._size),)

    def add(self, data: bytes) -> "Spooled":
        try:
            with self._lock:
                self._file.seek(offset := self._size)
                self._size += self._file.write(data)
                self._file.flush()
        except OSError as error:
            raise InputError(
                f"the events can't be kept in {tempfile.gettempdir()} ({error.strerror}): "
                "set TMPDIR to a folder with more room"
            ) from error
        return Spooled(self, offset, len(data))

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


class Spooled(NamedTuple):
    """Some bytes in a spool."""

    spool: Spool
    offset: int
    size: int

    def read(self) -> bytes:
        return self.spool.read(self.offset, self.size)


class SpooledStore:
    """A `Store` with a row of integers for each event, which it makes a batch at a time."""

    def __init__(
        self, first_numbers: Sequence[int], events: Sequence[Iterable[EventBuilder]]
    ) -> None:
        """Takes each process's events in their order, and the number that its first one has."""
        self._spool, self._first_numbers = Spool(), np.array(first_numbers)
        self._texts: dict[str | None, int] = {None: 0}
        self._call_of: dict[int, int] = {}  # by the hash of a call
        self._calls = [pl.DataFrame(schema=CALL_SCHEMA)]
        self.index: list[SparseIndex] = []

        def numbered(first: int, own: Iterable[EventBuilder]) -> Iterator[tuple[int, EventBuilder]]:
            launches_ns = array.array("q")
            for number, event in enumerate(own, first):
                launches_ns.append(event.launch_ns)
                yield number, event
            count = len(launches_ns)
            rows = np.arange(0, count, SparseIndex.stride(count))
            self.index.append(SparseIndex(count, first + rows, np.array(launches_ns)[rows]))

        everyone = itertools.chain.from_iterable(map(numbered, first_numbers, events))
        while batch := list(itertools.islice(everyone, _BATCH_EVENTS)):
            self._add([number for number, _ in batch], [event for _, event in batch])
        self._counts = np.array([each.events for each in self.index])

    @property
    def calls(self) -> pl.DataFrame:
        """The distinct calls, which the events' `call` indexes."""
        return pl.concat(self._calls, rechunk=True)

    def _add(self, numbers: list[int], builders: list[EventBuilder]) -> None:
        events, known = keyed_frame(builders), len(self._call_of)
        calls = np.array(
            [self._call_of.setdefault(key, len(self._call_of)) for key in events["key"].to_list()]
        )
        distinct, firsts = np.unique(calls, return_index=True)
        if len(fresh := firsts[distinct >= known]):
            self._calls.append(events.select(*CALL_SCHEMA)[fresh])
        events = events.with_columns(process="rank", number=pl.Series(numbers), call=calls)
        columns, texts = launches_of(events.select(*LAUNCH_SCHEMA))
        codes = np.array([self._texts.setdefault(text, len(self._texts)) for text in texts] or [0])
        rows = [
            np.where(valid, codes[values] if name in TEXT_COLUMNS else values, _NULL)
            for name, (values, valid) in columns.items()
        ]
        self._spool.add(np.column_stack(rows).tobytes())

    def excerpt(self, lows: Integers, highs: Integers) -> Excerpt:
        first, end = ((each - self._first_numbers).clip(0, self._counts) for each in (lows, highs))
        rows = zip(np.cumsum(self._counts) - self._counts + first, end - first, strict=True)
        parts = [
            Spooled(self._spool, int(row) * _ROW_BYTES, int(count) * _ROW_BYTES)
            for row, count in rows
            if count > 0
        ]
        return _SpooledExcerpt(parts, list(self._texts))

    def frame(self) -> pl.DataFrame:
        lows = np.zeros_like(self._counts)
        return frame_of_launches(self.excerpt(lows, lows + NO_BOUND)())


@dataclass(frozen=True)
class _SpooledExcerpt:
    """Reads its rows when it is called, or when it is sent to another process."""

    parts: list[Spooled]
    texts: list[str | None]

    def __call__(self) -> Launches:
        return _unpack(self._read(), self.texts)

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        return functools.partial, (_unpack, self._read(), self.texts)

    def _read(self) -> Integers:
        rows = (np.frombuffer(part.read(), np.int64) for part in self.parts)
        table, done = np.empty(sum(part.size for part in self.parts) // 8, np.int64), 0
        for values in rows:
            table[done : (done := done + len(values))] = values
        return table.reshape(-1, len(LAUNCH_SCHEMA))


def _unpack(table: Integers, texts: list[str | None]) -> Launches:
    """As for a record, a column of nulls touches no memory, and one of codes takes a byte."""

    def column(name: str, values: Integers) -> Column:
        if not (valid := values != _NULL).any():
            return Column.null(len(values))
        values = np.where(valid, values, 0)
        return Column(values.astype(np.int8) if name in _BYTE_COLUMNS else values, valid)

    columns = zip(LAUNCH_SCHEMA, table.T, strict=True)
    return Launches({name: column(name, values) for name, values in columns}, texts)
