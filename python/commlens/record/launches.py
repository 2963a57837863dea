"""Turns the cells of events into columns, with no Python loop per event."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlens.record import layout
from commlens.record.column import Column, Integers
from commlens.record.layout import Cells
from commlens.record.notes import apply_notes

TEXT_COLUMNS = ("error", "algorithm", "protocol")
FLAG_COLUMNS = ("future_taken", "dispatching", "waited", "abandoned")
_CALL_MASK = np.uint32(2**layout.CALL_WIDTH - 1)
_OFFSETS = {name: place[1] for name, place in (layout.EVENT.fields or {}).items()}
# A table by cell is quicker than a search for so many events, unless it is far longer than they.
_LOOKED_UP_EVENTS, _CELLS_PER_EVENT = 500, 50
FLAGS = np.arange(256, dtype=np.uint64)  # a stamp's first byte
_SOUND_FLAGS = (layout.STATUS.of(FLAGS) < len(layout.STATUSES)) & (
    layout.TIMING.of(FLAGS) < len(layout.TIMINGS)
)


class Launches(NamedTuple):
    """Unpacked events. Each column has a row per event, by process and then oldest first.

    `call` indexes a list of calls, the `TEXT_COLUMNS` index `texts`, and `status` and `timing`
    index the layout's names. `source` replaces the call's `peer` where it is valid.
    """

    columns: dict[str, Column]
    texts: list[str | None]

    def take(self, rows: NDArray[Any]) -> "Launches":
        return Launches({name: each.take(rows) for name, each in self.columns.items()}, self.texts)


class Legend(NamedTuple):
    """What the references in one record's events mean."""

    process: int
    has_steps: bool
    call_cells: Integers  # sorted; the calls are in this order
    errors: dict[int, str | None]  # by cell
    first_call: int = 0


class Piece(NamedTuple):
    """Some of a record's events, oldest first, and the notes on their kernels."""

    events: Cells
    kernels: Cells
    legend: Legend


def calls_of(events: Cells) -> NDArray[np.uint32]:
    """Returns the cell of each event's call. It needs only their first three words."""
    return events[:, 2].astype(np.uint32) & _CALL_MASK


def sound_events(events: Cells, call_cells: Integers) -> Cells:
    """Drops the events whose call, status or timing is damaged."""
    if not len(call_cells):
        return events[:0]
    calls = calls_of(events)
    sound = call_cells.take(_places_in(call_cells, calls), mode="clip") == calls
    sound &= _SOUND_FLAGS.take(events[:, 0].astype(np.uint8))
    return events if sound.all() else events[sound]


def _places_in(call_cells: Integers, calls: NDArray[Any]) -> NDArray[Any]:
    """Where each call is among the sorted cells. One that is not among them gets any place."""
    if len(calls) < _LOOKED_UP_EVENTS or call_cells[-1] > _CELLS_PER_EVENT * len(calls):
        return call_cells.searchsorted(calls)
    places = np.zeros(call_cells[-1] + 1, np.int32)
    places[call_cells] = np.arange(len(call_cells))
    return places.take(calls, mode="clip")


def oldest_first(cells: Cells, rows: Integers) -> Cells:
    if len(rows) > 1:
        numbers = layout.NUMBER.of(cells[:, 0][rows])
        if (numbers[1:] < numbers[:-1]).any():
            rows = rows[np.argsort(numbers, kind="stable")]
    return cells.take(rows, axis=0)


def unpack(pieces: Sequence[Piece]) -> Launches:
    lengths = [len(piece.events) for piece in pieces]
    legends = [piece.legend for piece in pieces]
    words, count = _words(pieces, lengths), sum(lengths)
    columns = _columns(words)
    columns["process"] = Column.full(np.repeat([each.process for each in legends], lengths))
    has_steps = np.repeat([each.has_steps for each in legends], lengths)
    columns["step"] = Column(_field(words, "step").astype(np.int64), has_steps)
    columns["call"] = calls = Column.full(_field(words, "call") & _CALL_MASK)
    noted = any(len(piece.kernels) or piece.legend.errors for piece in pieces)
    columns |= {
        name: Column.null(count, writable=noted) for name in (*TEXT_COLUMNS, "channels", "ready_ns")
    }
    columns["hidden_ns"] = Column.null(count, writable=False)

    texts: list[str | None] = []
    kernels, kernel_rows, end = [], [], 0
    for (_, notes, legend), length in zip(pieces, lengths, strict=True):
        first, end = end, end + length
        own = calls.values[first:end]
        np.add(_places_in(legend.call_cells, own), legend.first_call, out=own)
        if legend.errors:
            # An error's text is written after its event, so a live copy can lack it.
            rows = first + np.flatnonzero(columns["status"].values[first:end] == layout.FAILED)
            cells, which = np.unique(_field(words, "outcome")[rows], return_inverse=True)
            columns["error"].put(rows, len(texts) + which)
            texts += [legend.errors.get(cell) for cell in cells.tolist()]
        if len(notes) and length:
            numbers, theirs = columns["number"].values[first:end], layout.NUMBER.of(notes[:, 0])
            rows = numbers.searchsorted(theirs).clip(max=length - 1)
            known = numbers[rows] == theirs
            kernels.append(notes[known])
            kernel_rows.append(first + rows[known])
    if kernels:
        fields = np.concatenate(kernels).view(layout.KERNEL)[:, 0]
        apply_notes(fields, np.concatenate(kernel_rows), columns, texts)
    return Launches(columns, texts)


def _words(pieces: Sequence[Piece], lengths: Sequence[int]) -> layout.Words:
    """A row for each word of a cell. A piece is turned while it is in the processor's cache."""
    words = np.empty((layout.CELL_WORDS, sum(lengths)), np.uint64)
    return np.concatenate([piece.events.T for piece in pieces], axis=1, out=words)


def _field(words: layout.Words, name: str, index: int = 0) -> NDArray[Any]:
    """Of `layout.EVENT`, as a view. `index` picks from a field that is an array."""
    kind = layout.EVENT[name].base
    word, within = divmod(_OFFSETS[name] + index * kind.itemsize, 8)
    return np.asarray(words[word].view(kind)[within // kind.itemsize :: 8 // kind.itemsize])


def _columns(words: layout.Words) -> dict[str, Column]:
    def integers(name: str, index: int = 0) -> Integers:
        return _field(words, name, index).astype(np.int64)

    def has(flag: layout.Bits) -> NDArray[np.bool_]:
        return np.asarray(flags & np.uint16(flag.mask) != 0)

    def codes(bits: layout.Bits) -> Column:
        return Column.of_codes(((flags & np.uint16(bits.mask)) >> bits.shift).astype(np.int8))

    stamps, launch_ns = _field(words, "stamp"), integers("launch_ns")
    flags = stamps.astype(np.uint16)
    columns = {
        "number": Column.full(layout.NUMBER.of(stamps)),
        "status": codes(layout.STATUS),
        "timing": codes(layout.TIMING),
        "launch_ns": Column.full(launch_ns),
        "future_taken": codes(layout.FUTURE_TAKEN),
        "seq": Column(integers("seq"), has(layout.HAS_SEQ)),
        "source": Column(integers("outcome"), has(layout.HAS_SOURCE)),
    }
    beside_call = (_field(words, "call") >> layout.CALL_WIDTH).astype(np.int8)
    columns["abandoned"], stage = Column.of_codes(beside_call & 1), beside_call >> 1
    waited = stage == layout.Stage.WAITED.value
    # Whoever takes an op's future can wait on that, unseen.
    waits_seen = waited | ((stage != layout.Stage.UNKNOWN.value) & ~has(layout.FUTURE_TAKEN))
    columns["waited"] = Column(waited.view(np.int8), waits_seen)
    columns["dispatching"] = Column.of_codes(
        (stage == layout.Stage.DISPATCHING.value).view(np.int8)
    )
    outcome = columns["source"]
    is_count = (outcome.values != layout.NO_CELL) & ~outcome.valid
    columns["forward"] = Column(
        outcome.values, is_count & (columns["status"].values != layout.FAILED)
    )
    for index, name in enumerate(layout.MOMENTS):
        offset = integers("moment_low", index)
        if (high := _field(words, "moment_high", index)).any():
            offset |= high.astype(np.int64) << 32
            coarse = offset >= layout.MICROSECONDS_FLAG
            offset[coarse] = (offset[coarse] - layout.MICROSECONDS_FLAG) * 1000
        offset += launch_ns
        columns[name] = Column(offset, has(layout.HAS_MOMENT[name]))
    return columns
