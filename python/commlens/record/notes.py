"""What was noted about events that ran on a GPU, mostly by the NCCL plugin."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlens.record import layout
from commlens.record.column import Column, Integers
from commlens.record.fields import text

ABANDONED = "NCCL's communicator was aborted before the op had finished"
_DEVICE, _KERNEL, _LAUNCH = map(layout.TIMINGS.index, ("device", "kernel", "launch"))
_CLOCKS_NS = 2_000_000  # how far apart two readings of the GPU's clock can land on the host's
_CUDA_EVENT_NS = 30_000  # a stream takes this from a CUDA event to a kernel, and on to the next one
# By this share a kernel's length may differ from the time between its CUDA events, since the two
# are taken by different timers.
_AGREEING_SHARE = 0.05


class Progress(NamedTuple):
    """A link to a peer or, without a direction, a channel that has started and not stopped."""

    number: int
    channel: int
    status: str
    direction: str | None = None
    waiting_for: str | None = None
    peer: int | None = None
    nccl_peer: int | None = None
    steps: int | None = None
    steps_done: int | None = None
    bytes: int | None = None
    moved_ns: int | None = None


def apply_notes(
    notes: NDArray[Any], rows: Integers, columns: dict[str, Column], texts: list[str | None]
) -> None:
    """Refines the events' columns by the notes. `rows` has the row of each note's event."""
    ready = layout.IS_READY.of(notes["stamp"]) != 0
    columns["ready_ns"].put(rows[ready], notes["start_ns"][ready])
    known = ~ready & (layout.STATUS.of(notes["stamp"]) < len(layout.STATUSES))
    kernels, rows = notes[known], rows[known]

    columns["channels"].put(rows, kernels["channels"])
    for name in ("algorithm", "protocol"):
        names, index = np.unique(kernels[name], return_inverse=True)
        columns[name].put(rows, len(texts) + index)
        texts += [text(value).lower() or None for value in names.tolist()]

    # CUDA events decide whether an op has ended. Without them, NCCL's word is all there is.
    status, outcome = columns["status"].values[rows], layout.STATUS.of(kernels["stamp"])
    doubtful = layout.IS_DOUBTFUL.of(kernels["stamp"]) != 0
    untimed = (columns["timing"].values[rows] == _LAUNCH) & (status != layout.FAILED)
    refined = (status == layout.OK) & (outcome == layout.OK) & _agree(kernels, rows, columns)
    running = (status == layout.PENDING) & (outcome == layout.PENDING) & (kernels["start_ns"] != 0)
    refined |= running & ~doubtful & columns["start_ns"].valid[rows]
    taken = np.where(untimed, ~doubtful | (outcome == layout.FAILED), refined)
    kernels, rows, outcome = kernels[taken], rows[taken], outcome[taken]

    columns["status"].put(rows, outcome)
    columns["timing"].put(rows, _KERNEL)
    started = kernels["start_ns"] != 0
    columns["start_ns"].valid[rows] = False
    columns["start_ns"].put(rows[started], kernels["start_ns"][started])
    columns["end_ns"].put(rows[outcome == layout.OK], kernels["end_ns"][outcome == layout.OK])
    columns["error"].put(rows[outcome == layout.FAILED], len(texts))
    texts.append(ABANDONED)


def _agree(kernels: NDArray[Any], rows: Integers, columns: dict[str, Column]) -> NDArray[np.bool_]:
    """Whether each kernel can be the one that ran between its op's two CUDA events.

    NCCL's proxy may notice a kernel late, so one that is only later than those passes, unless
    there is reason to doubt it.
    """
    start, end = (columns[name].take(rows) for name in ("start_ns", "end_ns"))
    exact = columns["timing"].values[rows] == _DEVICE
    late_ns, timed_ns = kernels["end_ns"] - end.values, end.values - start.values
    longer_ns = kernels["end_ns"] - kernels["start_ns"] - timed_ns
    allowed_ns = np.maximum(_CUDA_EVENT_NS, _AGREEING_SHARE * timed_ns)
    fits = (kernels["start_ns"] >= start.values - _CLOCKS_NS) & (longer_ns <= allowed_ns)
    fits = np.where(exact, fits & (late_ns >= -_CLOCKS_NS), fits | ~start.valid)
    same = exact & (late_ns <= _CLOCKS_NS) & (longer_ns >= -allowed_ns)
    trusted = layout.IS_DOUBTFUL.of(kernels["stamp"]) == 0
    return np.asarray(fits & (trusted | same) & (kernels["end_ns"] != 0))


def read_progress(kernel_cells: layout.Cells, link_cells: layout.Cells) -> list[Progress]:
    """Lists how far NCCL had got. There are only as many rows as the process has connections."""
    if not len(kernel_cells) and not len(link_cells):
        return []
    kernels, links = kernel_cells.view(layout.KERNEL)[:, 0], link_cells.view(layout.LINK)[:, 0]
    running = (kernels["running_channels"] != 0) & (layout.IS_DOUBTFUL.of(kernels["stamp"]) == 0)
    rows = [
        Progress(number, channel, status)
        for number, status, kernel in _notes(kernels[running])
        for channel in range(64)
        if status != "ok" and int(kernel["running_channels"]) >> channel & 1
    ]
    rows += [
        Progress(
            number,
            status=status,
            direction="send" if link["sends"] else "recv",
            waiting_for=layout.WAITING_FOR[link["waiting_for"] % len(layout.WAITING_FOR)],
            peer=int(link["peer"]) if link["peer"] >= 0 else None,
            **{
                name: int(link[name])
                for name in ("channel", "nccl_peer", "steps", "steps_done", "bytes", "moved_ns")
            },
        )
        for number, status, link in _notes(links)
    ]
    return sorted(rows, key=lambda row: (row.number, row.channel, row.direction or ""))


def _notes(cells: NDArray[Any]) -> list[tuple[int, str, Any]]:
    numbers, statuses = layout.NUMBER.of(cells["stamp"]), layout.STATUS.of(cells["stamp"])
    return [
        (int(number), layout.STATUSES[status], cell)
        for number, status, cell in zip(numbers, statuses, cells, strict=True)
        if status < len(layout.STATUSES)
    ]
