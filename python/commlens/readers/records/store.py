"""The events of record files: in memory, or left in the files until they are asked for."""

import bisect
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.errors import InputError
from commlens.readers.files import naming
from commlens.record import layout
from commlens.record.column import Integers
from commlens.record.launches import Launches, Legend, Piece, oldest_first, sound_events, unpack
from commlens.record.layout import Cells, Kind
from commlens.record.zones import Zones
from commlens.tables.store import NO_BOUND, Excerpt, SparseIndex, frame_of_launches

_NO_CELLS = np.zeros((0, layout.CELL_WORDS), np.uint64)


class OnDiskRecord(NamedTuple):
    """A record that no longer changes."""

    path: Path
    size_bytes: int
    zones: Zones
    legend: Legend


class _UnreadPiece(NamedTuple):
    """A piece that has yet to be read."""

    path: Path
    size_bytes: int
    spans: list[tuple[int, int]]
    low: int
    high: int
    legend: Legend


class RecordStore:
    """The `Store` of records, which unpacks only the events that are asked for.

    Whoever calls an excerpt reads the files, unless the store `reads_here` as it makes one.
    """

    def __init__(
        self,
        records: Sequence[Piece | OnDiskRecord],
        index: Sequence[SparseIndex],
        reads_here: bool,
    ) -> None:
        self._records, self._reads_here = records, reads_here
        self.index = index

    def excerpt(self, lows: Integers, highs: Integers) -> Excerpt:
        parts = map(_part, self._records, lows.tolist(), highs.tolist())
        return functools.partial(_fetch, list(map(_read, parts) if self._reads_here else parts))

    def frame(self) -> pl.DataFrame:
        lows = np.zeros(len(self._records), np.int64)
        return frame_of_launches(self.excerpt(lows, lows + NO_BOUND)())


def _part(record: Piece | OnDiskRecord, low: int, high: int) -> Piece | _UnreadPiece:
    if low >= high:
        return Piece(_NO_CELLS, _NO_CELLS, record.legend)
    if isinstance(record, OnDiskRecord):
        spans = record.zones.spans(low, high)
        return _UnreadPiece(record.path, record.size_bytes, spans, low, high, record.legend)
    if (low, high) == (0, NO_BOUND):
        return record

    return Piece(
        _between(record.events, low, high), _between(record.kernels, low, high), record.legend
    )


def _between(cells: Cells, low: int, high: int) -> Cells:
    if not len(cells):
        return cells
    shift = layout.NUMBER.shift  # a stamp's highest bits are its number
    stamps = cells[:, 0].data  # NumPy's own search would first copy them all
    first = bisect.bisect_left(stamps, low << shift)
    return cells[first : bisect.bisect_left(stamps, high << shift, first)]


def _fetch(parts: Sequence[Piece | _UnreadPiece]) -> Launches:
    return unpack(list(map(_read, parts)))


def _read(piece: Piece | _UnreadPiece) -> Piece:
    if isinstance(piece, Piece):
        return piece
    cells = _read_cells(piece)
    stamps = cells[:, 0].copy()
    numbers = layout.NUMBER.of(stamps)
    kinds = layout.KIND.of(stamps) * ((numbers >= piece.low) & (numbers < piece.high))
    events = oldest_first(cells, np.flatnonzero(kinds == Kind.EVENT.value))
    kernels = cells[kinds == Kind.KERNEL.value]
    return Piece(sound_events(events, piece.legend.call_cells), kernels, piece.legend)


def _read_cells(piece: _UnreadPiece) -> Cells:
    with naming(piece.path), piece.path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < piece.size_bytes:
            raise InputError("it changed while it was being read")
        cells = np.zeros((sum(count for _, count in piece.spans), layout.CELL_WORDS), np.uint64)
        done = 0
        for first, count in piece.spans:
            file.seek(layout.HEADER_BYTES + first * layout.CELL_BYTES)
            file.readinto(cells[done : done + count].data)
            done += count
    return cells
