"""Copies a record that another thread or process may be writing, without a lock."""

import mmap
import time
from collections.abc import Iterator
from io import BufferedRandom

import numpy as np
from numpy.typing import NDArray

from commlens.record import layout
from commlens.record.header import Header, check_size, parse_header
from commlens.record.layout import Cells, Image, Kind, MarkerKind, Words

_OVER_NS = 10**9  # a process's threads go on a little after it has recorded its exit
_PART_CELLS = 2**16  # are copied at a time, which keeps under 4 MiB of a record in memory


def is_over(header: Header) -> bool:
    """Whether no thread of its process writes it any more."""
    since_ns = time.time_ns() - header.heartbeat_unix_ns
    return header.state != layout.State.RUNNING and since_ns > _OVER_NS


def take_image(memory: memoryview | mmap.mmap) -> tuple[Header, Image]:
    """Returns a copy in which every event is whole, or a view if the process has ended.

    The writer announces bytes in a cell's stamp only after it has written them, and changes the
    stamp before it reuses them. So a cell is good if it had the same owner before and after the
    copy, and then it holds what the earlier stamp says.
    """
    start = bytes(memory[: layout.HEADER_BYTES])
    header = parse_header(start)
    check_size(header, len(memory))
    live = np.frombuffer(memory, np.uint8, count=header.record_bytes)

    if is_over(header):
        return header, live

    stamps = stamps_of(live).copy()
    live = _up_to_last_used(live, stamps)
    stamps = stamps[: len(cells_of(live))]
    image = live.copy()
    image[: layout.HEADER_BYTES] = np.frombuffer(start, np.uint8)
    stamps_of(image)[:] = _agreed(stamps, stamps_of(live).copy(), header.events)
    return header, image


def write_image(memory: mmap.mmap, target: BufferedRandom) -> None:
    """Copies a record as `take_image` does, but into a file and a part at a time."""
    start = bytes(memory[: layout.HEADER_BYTES])
    header = parse_header(start)
    check_size(header, len(memory))
    cells = cells_of(np.frombuffer(memory, np.uint8, count=header.record_bytes))

    def parts() -> Iterator[tuple[slice, Cells]]:
        for first in range(0, len(cells), _PART_CELLS):
            yield (rows := slice(first, first + _PART_CELLS)), cells[rows]
            memory.madvise(mmap.MADV_DONTNEED)

    def all_stamps() -> Words:
        stamps = np.empty(len(cells), np.uint64)
        for rows, part in parts():
            stamps[rows] = part[:, 0]
        return stamps

    before = all_stamps()
    target.write(start)
    for _, part in parts():
        target.write(part.data)
    # A definition goes after its events do. So they are checked last, and none is left without it.
    sooner = all_stamps()
    for rows, part in parts():
        is_event = layout.KIND.of(before[rows]) == Kind.EVENT.value
        after = np.where(is_event, part[:, 0], sooner[rows])
        agreed = _agreed(before[rows].copy(), after, header.events)
        if ((agreed != after) | (before[rows] != after)).any():
            copied = np.empty_like(part)
            target.seek(place := layout.HEADER_BYTES + rows.start * layout.CELL_BYTES)
            target.readinto(copied.data)
            copied[:, 0] = agreed
            target.seek(place)
            target.write(copied.data)
    target.flush()


def take_tail(memory: mmap.mmap, header: Header, events: int) -> tuple[Image, Cells]:
    """Returns a view of the whole record, and a copy of the last cells that `header` knows of.

    Those hold about so many events, and take the same time however long the record is.
    """
    check_size(header, len(memory))
    live = np.frombuffer(memory, np.uint8, count=header.record_bytes)
    cells = cells_of(live)
    count = min(header.claims * events // max(header.events, 1) + 16, header.claims)
    while True:
        count = min(count, header.cells) if header.claims else header.cells
        rows = np.arange(header.cursor - count, header.cursor) % max(header.cells, 1)
        stamps = cells[rows, 0]
        enough = np.count_nonzero(layout.KIND.of(stamps) == Kind.EVENT.value) >= events
        if enough or count >= min(header.claims, header.cells):
            break
        count = 2 * count + 1
    tail = cells.take(rows, axis=0)
    tail[:, 0] = _agreed(stamps, cells[rows, 0], header.events)
    return live, tail


def _agreed(stamps: Words, after: Words, events: int) -> Words:
    """Takes the stamps from before and after a copy, and the header's count from before both."""
    # An event newer than the header may use a definition that was written during the copy.
    newer = stamps >= np.uint64(events << layout.NUMBER.shift)
    newer &= stamps & layout.KIND.mask == Kind.EVENT.value
    if len(unsure := np.flatnonzero(newer | (stamps != after))):
        stamps[unsure] = _settled(stamps[unsure], after[unsure], newer[unsure])
    return stamps


def _settled(stamps: Words, after: Words, newer: NDArray[np.bool_]) -> Words:
    owner = layout.KIND.mask | layout.NUMBER.mask
    is_event = layout.KIND.of(stamps) == Kind.EVENT
    remarked = (layout.KIND.of(stamps) == Kind.MARK) & ((stamps ^ after) & layout.MARK.mask != 0)
    stamps[((stamps ^ after) & owner != 0) | newer | remarked] = 0
    # An op that succeeded after a timeout had its end rewritten, perhaps while we copied it.
    reopened = is_event & (layout.STATUS.of(stamps) == layout.FAILED)
    reopened &= layout.STATUS.of(after) != layout.FAILED
    stamps[reopened] &= ~(layout.STATUS.mask | layout.HAS_MOMENT["end_ns"].mask)
    return stamps


def _up_to_last_used(image: Image, stamps: Words) -> Image:
    used = stamps[::-1] != 0
    cells = len(used) - int(used.argmax()) if used.any() else 0
    return image[: layout.HEADER_BYTES + cells * layout.CELL_BYTES]


def cells_of(image: Image) -> Cells:
    return image[layout.HEADER_BYTES :].view(np.uint64).reshape(-1, layout.CELL_WORDS)


def stamps_of(image: Image) -> Words:
    return cells_of(image)[:, 0]


def mark_saved(image: Image) -> Image:
    """Makes an image a record of its own, whose process is not expected to go on writing it."""
    image = _up_to_last_used(image, stamps_of(image))
    header = image[: layout.HEADER.itemsize].view(layout.HEADER)
    header["state"] = layout.State.SAVED
    header["cells"] = len(cells_of(image))
    return image


def markers_of(image: Image, kind: MarkerKind) -> Cells:
    return cells_of(image)[_holds(stamps_of(image), kind)]


def _holds(stamps: Words, kind: MarkerKind) -> NDArray[np.bool_]:
    wanted = np.uint64(Kind.MARK | kind << layout.MARK.shift)
    return np.asarray(stamps & (layout.KIND.mask | layout.MARK.mask) == wanted)


def without_events(image: Image) -> Image:
    """A smaller image with the same samples, set-up calls, phases, summaries and definitions."""
    stamps = stamps_of(image).copy()
    kinds = layout.KIND.of(stamps)
    sampled, sets_up = _holds(stamps, MarkerKind.SAMPLES), _holds(stamps, MarkerKind.SET_UP)
    defines = (kinds == Kind.DEFINITION.value) | (kinds == Kind.CONTINUATION.value)
    of_steps = _holds(stamps, MarkerKind.PHASE) | _holds(stamps, MarkerKind.SUMMARY)
    waits = _holds(stamps, MarkerKind.WAIT)
    rows = np.flatnonzero(sampled | waits | sets_up | of_steps | defines)
    smaller = np.append(image[: layout.HEADER_BYTES], cells_of(image)[rows].view(np.uint8))

    def renumber(references: NDArray[np.uint32], chosen: NDArray[np.bool_]) -> None:
        old = references[chosen]
        new = rows.searchsorted(old)
        lost = np.where(old == layout.NO_CELL, old, len(rows))
        references[chosen] = np.where(np.append(rows, -1)[new] == old, new, lost)

    as_definitions = cells_of(smaller).view(layout.DEFINITION)[:, 0]
    as_samples = cells_of(smaller).view(layout.SAMPLES)[:, 0]
    renumber(as_definitions["next"], defines[rows])
    renumber(as_definitions["uses"], kinds[rows] == Kind.DEFINITION.value)
    renumber(as_samples["thread"], sampled[rows])
    renumber(as_samples["stacks"], sampled[rows])
    for name in ("note", "stack"):
        renumber(cells_of(smaller).view(layout.WAIT)[:, 0][name], waits[rows])
    renumber(cells_of(smaller).view(layout.SET_UP)[:, 0]["uses"], sets_up[rows])
    return smaller
