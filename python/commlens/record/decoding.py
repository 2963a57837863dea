"""Decodes a record's bytes into its events, calls, steps and ranges."""

import contextlib
import dataclasses
import functools
import mmap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from commlens.record import layout
from commlens.record.calls import Call
from commlens.record.column import Integers
from commlens.record.definitions import DamagedError, Definitions, Group
from commlens.record.exceptions import NotedException, exception_of
from commlens.record.header import Header, check_size, parse_header
from commlens.record.history import RankIncident, incidents_of
from commlens.record.image import cells_of, take_tail
from commlens.record.launches import FLAGS, Legend, Piece, calls_of, oldest_first, sound_events
from commlens.record.layout import Image, Kind, MarkerKind
from commlens.record.notes import Progress, read_progress
from commlens.record.set_up import SetUp, summarise_set_up
from commlens.record.stacks import Stack
from commlens.record.updates import UpdateRun, update_runs_of
from commlens.record.zones import LONGEST_STRIDE, Zones

_COUNTERS = ("events", "bytes", "failed", "timed", "duration_ns")
_HEAD_WORDS = 3  # an event's stamp, launch and call, which is all that an index needs
_PART_ZONES = 256  # are indexed at a time, which keeps under 4 MiB of the file in memory
_MOST_HEADS = 2**21  # take 100 MiB while they are put in order; a longer record is read twice
_FEW = 500  # references; for fewer, a set is quicker than NumPy's calls
_NO_CELLS = np.zeros((0, layout.CELL_WORDS), np.uint64)
_KIND_MASK = np.uint8(layout.KIND.mask)
_MARKER_MASK = np.uint16(layout.KIND.mask | layout.MARK.mask)
_MARKERS = {  # the bits of a stamp that tell each kind, and an array without any
    kind: (Kind.MARK | kind << layout.MARK.shift, np.zeros(0, getattr(layout, kind.name)))
    for kind in MarkerKind
}
_IS_TOTAL = int(layout.IS_TOTAL.mask)
_HAS_FAILED = layout.STATUS.of(FLAGS) == layout.FAILED
_T = TypeVar("_T")


@dataclass(frozen=True)
class Record:
    """One process's record, decoded. Its events are still packed, in `piece`."""

    header: Header
    piece: Piece  # all its events
    calls: list[Call]
    groups: list[Group]
    stacks: dict[int, Stack]  # by the `stack_id` of a call
    image: Image
    set_up: SetUp
    steps: Integers  # the steps whose end is known
    step_ends_ns: Integers
    ranges: NDArray[Any]  # of `layout.RANGE`, as they ended
    range_names: dict[int, str | None]  # by cell
    progress: list[Progress]
    totals: list[dict[str, Any]]  # per op, backend and group; none unless they cover every event
    milestones: NDArray[Any]  # of `layout.MILESTONE`
    has_phases: bool
    incidents: tuple[RankIncident, ...]
    updates: tuple[UpdateRun, ...]
    exception: NotedException | None
    damaged: int  # events that could not be read
    zones: Zones | None = None  # in an index, where its events are in the file
    thinned: int = 0  # events that the index of a long record has counted, and left out of `piece`

    def __len__(self) -> int:
        return len(self.piece.events) + self.thinned

    @property
    def dropped(self) -> int:
        return max(self.header.events - len(self) - self.damaged, 0)


def decode(header: Header, image: Image, last: int | None = None) -> Record:
    """Decodes an image. With `last`, it takes only so many new events, and all unfinished ones."""
    cells = cells_of(image)
    return _decode(header, image, cells, _events_among(cells, header, last))


def decode_index(memory: mmap.mmap) -> Record:
    """Indexes a record that no longer changes. Events get only their stamp, launch and call.

    It is read in parts, whose pages are given back, so the file is never in memory as a whole.
    """
    header = parse_header(bytes(memory[: layout.HEADER_BYTES]))
    check_size(header, len(memory))
    image = np.frombuffer(memory, np.uint8, count=header.record_bytes)
    cells, heads, others, zones = cells_of(image), [], [], []
    length = Zones.length_for(len(cells))
    # A process of several worlds has its events sorted into those later, which needs them all.
    is_long = min(header.events, len(cells)) > _MOST_HEADS and not header.joined
    known_calls = np.zeros((len(cells) + 1) * is_long, np.bool_)

    def parts() -> Iterator[tuple[layout.Cells, NDArray[np.uint8], layout.Cells]]:
        for first in range(0, max(len(cells), 1), _PART_ZONES * length):
            part = cells[first : first + _PART_ZONES * length]
            kinds = part[:, 0].astype(np.uint8) & _KIND_MASK
            places = (kinds == Kind.EVENT.value).nonzero()[0] * layout.CELL_WORDS
            yield part, kinds, part.take(places + np.arange(_HEAD_WORDS)[:, None]).T
            memory.madvise(mmap.MADV_DONTNEED)

    for part, kinds, own in parts():
        heads.append(_with_new_references(own, known_calls) if is_long else own)
        others.append(part.compress(kinds >= Kind.MARK.value, axis=0))
        counted = (kinds == Kind.EVENT.value) | (kinds == Kind.KERNEL.value)
        zones.append(Zones.of(part[:, 0].copy(), counted, length))
    events = np.concatenate(heads)
    del heads
    if (events[1:, 0] < events[:-1, 0]).any():
        events = oldest_first(events, np.arange(len(events)))
    record = _decode(header, image, np.concatenate(others), events)
    record = dataclasses.replace(record, zones=Zones.joined(zones))
    return _thinned(record, (own for _, _, own in parts())) if is_long else record


def _with_new_references(events: layout.Cells, known_calls: NDArray[np.bool_]) -> layout.Cells:
    """Keeps an event of each call that is not known yet, and all that may have an error."""
    calls = np.minimum(calls_of(events), len(known_calls) - 1)
    kept = _HAS_FAILED.take(events[:, 0].astype(np.uint8))
    fresh = np.flatnonzero(~known_calls[calls])
    kept[fresh[np.unique(calls[fresh], return_index=True)[1]]] = True
    known_calls[calls] = True
    return events.compress(kept, axis=0)


def _thinned(record: Record, parts: Iterable[layout.Cells]) -> Record:
    """Counts all events, and keeps only those of a sparse index, with the oldest and the newest."""

    def sparse(events: layout.Cells) -> layout.Cells:
        numbers = layout.NUMBER.of(events[:, 0])
        ends = numbers.min(initial=2**62), numbers.max(initial=0)
        return events.compress((numbers % LONGEST_STRIDE == 0) | np.isin(numbers, ends), axis=0)

    kept, found, count = [], 0, 0
    for part in parts:
        sound = sound_events(part, record.piece.legend.call_cells)
        found, count = found + len(part), count + len(sound)
        kept.append(sparse(sound))
    events = sparse(np.concatenate(kept))
    piece = record.piece._replace(events=oldest_first(events, np.arange(len(events))))
    return dataclasses.replace(
        record, piece=piece, damaged=found - count, thinned=count - len(events)
    )


def decode_tail(memory: mmap.mmap, header: Header, last: int) -> Record:
    """Decodes only the newest events as of `header`, and the steps and ranges among them.

    Their definitions are read from the live record, where they stay for as long as the events do.
    The result has no samples, totals, set-up or history.
    """
    live, tail = take_tail(memory, header, last)
    stamps = tail[:, 0]
    kinds = layout.KIND.of(stamps)
    timed = (kinds == Kind.MARK.value) & (layout.MARK.of(stamps) <= MarkerKind.RANGE.value)
    # What the cursor stepped over is of an earlier lap.
    recent = (kinds != Kind.MARK.value) & (layout.NUMBER.of(stamps) >= header.events - len(tail))
    tail = tail[timed | (recent & (kinds != Kind.CLAIMED.value))]
    record = _decode(header, live, tail, _events_among(tail, header, None))
    return dataclasses.replace(record, image=live[: layout.HEADER_BYTES].copy())


def _events_among(cells: layout.Cells, header: Header, last: int | None) -> layout.Cells:
    stamps = cells[:, 0]
    wanted = stamps.astype(np.uint8) & _KIND_MASK == Kind.EVENT.value
    if last is not None and last < header.events:
        recent = layout.NUMBER.of(stamps) >= header.events - last
        wanted &= recent | (layout.STATUS.of(stamps) != layout.OK)
    return oldest_first(cells, wanted.nonzero()[0])


def _decode(header: Header, image: Image, cells: layout.Cells, found: layout.Cells) -> Record:
    """`found` are the events, and `cells` hold at least the markers, notes and totals."""
    count, parts = (len(image) - layout.HEADER_BYTES) // layout.CELL_BYTES, _by_kind(cells)
    definitions, markers_of = Definitions(image, header), functools.partial(_markers, parts)
    calls, errors = _resolve(_distinct(calls_of(found), count), definitions.call), {}
    if (failed := _HAS_FAILED.take(found[:, 0].astype(np.uint8))).any():
        errors = _resolve(_distinct(found[failed, 2] >> np.uint64(32), count), definitions.text)
    legend = Legend(header.rank, header.steps > 0, np.array(list(calls), np.int64), errors)
    events = sound_events(found, legend.call_cells)
    groups = definitions.groups.copy()
    kernels, links, totals = (
        parts.get(kind, _NO_CELLS) for kind in (Kind.KERNEL, Kind.LINK, Kind.CLAIMED)
    )
    steps, step_ends_ns = _step_ends(markers_of(MarkerKind.STEPS))
    ranges = markers_of(MarkerKind.RANGE)
    return Record(
        header=header,
        piece=Piece(events, kernels, legend),
        calls=list(calls.values()),
        groups=groups,
        stacks=definitions.stacks,
        image=image,
        set_up=summarise_set_up(markers_of(MarkerKind.SET_UP), definitions),
        steps=steps,
        step_ends_ns=step_ends_ns,
        ranges=ranges,
        range_names=_resolve(_distinct(ranges["name"], count), definitions.text),
        progress=read_progress(kernels, links),
        totals=_totals(np.frombuffer(totals, layout.TOTAL), definitions, header.events),
        milestones=markers_of(MarkerKind.MILESTONE),
        has_phases=len(markers_of(MarkerKind.PHASE)) > 0,
        incidents=incidents_of(markers_of(MarkerKind.INCIDENT), definitions),
        updates=update_runs_of(markers_of(MarkerKind.UPDATES), definitions),
        exception=exception_of(markers_of(MarkerKind.EXCEPTION), definitions),
        damaged=len(found) - len(events),
    )


def _markers(parts: dict[int, layout.Cells], kind: MarkerKind) -> NDArray[Any]:
    key, none = _MARKERS[kind]
    return np.frombuffer(parts[key], none.dtype) if key in parts else none


def _by_kind(cells: layout.Cells) -> dict[int, layout.Cells]:
    """The markers, notes and totals, oldest first, by the bits of a stamp that say which it is."""
    flags = cells[:, 0].astype(np.uint16)
    kinds = flags & _KIND_MASK
    rows = (kinds >= Kind.MARK.value).nonzero()[0]
    keys = np.where(kinds == Kind.MARK.value, flags & _MARKER_MASK, kinds)[rows]
    rows = rows[np.lexsort((layout.NUMBER.of(cells[:, 0][rows]), keys))]
    parts, first, counts = {}, 0, np.bincount(keys)
    for key in counts.nonzero()[0].tolist():
        parts[key] = cells.take(rows[first : (first := first + counts[key])], axis=0)
    return parts


def _distinct(references: NDArray[Any], cells: int) -> list[int]:
    """In order, and without those that lead out of the record."""
    if len(references) < max(cells // 64, _FEW):  # then a set is quicker than a flag for each cell
        return sorted(cell for cell in set(references.tolist()) if cell < cells)
    used = np.zeros(cells + 1, np.bool_)
    used[np.minimum(references, cells)] = True
    return list(np.flatnonzero(used[:-1]).tolist())


def _resolve(cells: list[int], read: Callable[[int], _T]) -> dict[int, _T]:
    """It leaves out the definitions that are damaged."""
    values = {}
    for cell in cells:
        try:
            values[cell] = read(cell)
        except DamagedError:
            continue
    return values


def _step_ends(cells: NDArray[Any]) -> tuple[Integers, Integers]:
    if not len(cells):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    offsets = np.arange(cells["end_ns"].shape[1])
    stamps = cells["stamp"][:, None]
    filled = offsets < layout.COUNT.of(stamps)
    steps = (layout.NUMBER.of(stamps) + offsets)[filled]
    order = steps.argsort(kind="stable")
    return steps[order], cells["end_ns"][filled][order]


def _totals(cells: NDArray[Any], definitions: Definitions, events: int) -> list[dict[str, Any]]:
    totals = []
    for stamp, key, _, *counts in cells.tolist():
        if stamp & _IS_TOTAL and min(counts) >= 0 and counts[0] < 2**48:
            with contextlib.suppress(DamagedError):
                totals.append(definitions.total(key) | dict(zip(_COUNTERS, counts, strict=True)))
    return totals if sum(total["events"] for total in totals) >= events else []
