"""Turns an image into columns, with no Python loop per event."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from commlens.record import layout
from commlens.record.column import Column, Integers
from commlens.record.definitions import DamagedError, Definitions, Group
from commlens.record.header import Header, parse_header
from commlens.record.image import stamps_of
from commlens.record.layout import Image, Kind
from commlens.record.notes import Progress, apply_kernels, read_progress

TEXT_COLUMNS = ("error", "algorithm", "protocol")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Record:
    """Each column has a row per event, oldest first.

    `call` indexes `calls`, the `TEXT_COLUMNS` index `texts`, and `status` and `timing` index the
    layout's names. `source` replaces the call's `peer` where it is valid.
    """

    header: Header
    columns: dict[str, Column]
    calls: list[dict[str, Any]]
    texts: list[str | None]
    groups: list[Group]
    steps: Integers  # the steps whose end is known
    step_ends_ns: Integers
    progress: list[Progress]
    damaged: int  # events that could not be read

    def __len__(self) -> int:
        return len(self.columns["number"].values)

    @property
    def dropped(self) -> int:
        return max(self.header.events - len(self) - self.damaged, 0)


def decode(image: Image, last: int | None = None) -> Record:
    """With `last`, only that many of the newest events are read, and all unfinished ones."""
    header = parse_header(image[: layout.HEADER_BYTES].tobytes())
    kinds = layout.KIND.of(stamps_of(image))
    cells = image[layout.HEADER_BYTES :]
    wanted = kinds == Kind.EVENT
    if last is not None and last < header.events:
        stamps = stamps_of(image)
        recent = layout.NUMBER.of(stamps) >= header.events - last
        wanted &= recent | (layout.STATUS.of(stamps) != layout.OK)
    found = cells.view(layout.EVENT)[wanted]
    found = found[np.argsort(layout.NUMBER.of(found["stamp"]), kind="stable")]

    definitions = Definitions(image, header.rank, header.events)
    statuses = layout.STATUS.of(found["stamp"])
    error_cells = np.where(statuses == layout.FAILED, found["outcome"], layout.NO_CELL)
    calls, call_index = _resolve(found["call"], definitions.call)
    texts, error_index = _resolve(error_cells, definitions.text)
    # An error's text is written after its event, so a live copy can lack it and be sound.
    sound = (call_index >= 0) & (statuses < len(layout.STATUSES))
    sound &= layout.TIMING.of(found["stamp"]) < len(layout.TIMINGS)

    columns = _columns(found[sound], has_steps=header.steps > 0)
    columns["call"] = Column.full(call_index[sound])
    columns["error"] = Column(error_index[sound], error_index[sound] >= 0)
    kernels = cells.view(layout.KERNEL)[kinds == Kind.KERNEL]
    apply_kernels(kernels, columns, texts)
    steps, step_ends_ns = _step_ends(cells.view(layout.STEPS)[kinds == Kind.STEPS])
    return Record(
        header=header,
        columns=columns,
        calls=calls,
        texts=texts,
        groups=list(definitions.groups.values()),
        steps=steps,
        step_ends_ns=step_ends_ns,
        progress=read_progress(kernels, cells.view(layout.LINK)[kinds == Kind.LINK]),
        damaged=int((~sound).sum()),
    )


def _resolve(cells: NDArray[Any], read: Callable[[int], _T]) -> tuple[list[_T], Integers]:
    """Reads each distinct definition once. The index is -1 where it is damaged."""
    distinct, inverse = np.unique(cells, return_inverse=True)
    values: list[_T] = []
    indexes = np.full(len(distinct), -1, np.int64)
    for position, cell in enumerate(distinct.tolist()):
        with contextlib.suppress(DamagedError):
            values.append(read(cell))
            indexes[position] = len(values) - 1
    return values, indexes[inverse]


def _columns(events: NDArray[Any], *, has_steps: bool) -> dict[str, Column]:
    stamps = events["stamp"]

    def flagged(field: str, flag: layout.Bits) -> Column:
        return Column(events[field].astype(np.int64), flag.of(stamps) == 1)

    columns = {
        "number": Column.full(layout.NUMBER.of(stamps)),
        "status": Column.full(layout.STATUS.of(stamps)),
        "timing": Column.full(layout.TIMING.of(stamps)),
        "launch_ns": Column.full(events["launch_ns"]),
        "future_taken": Column.full(layout.FUTURE_TAKEN.of(stamps)),
        "seq": flagged("seq", layout.HAS_SEQ),
        "source": flagged("outcome", layout.HAS_SOURCE),
        "step": Column(events["step"].astype(np.int64), np.full(len(events), has_steps)),
    }
    for index, name in enumerate(layout.MOMENTS):
        offset = events["moment_high"][:, index].astype(np.int64) << 32
        offset |= events["moment_low"][:, index]
        coarse = offset >= layout.MICROSECONDS_FLAG
        offset[coarse] = (offset[coarse] - layout.MICROSECONDS_FLAG) * 1000
        columns[name] = Column(
            events["launch_ns"] + offset, layout.HAS_MOMENT[name].of(stamps) == 1
        )
    return columns


def _step_ends(cells: NDArray[Any]) -> tuple[Integers, Integers]:
    slots = np.arange(cells["end_ns"].shape[1])
    filled = slots < layout.STEP_COUNT.of(cells["stamp"])[:, None]
    steps = (layout.NUMBER.of(cells["stamp"])[:, None] + slots)[filled]
    order = np.argsort(steps)
    return steps[order], cells["end_ns"][filled][order]
