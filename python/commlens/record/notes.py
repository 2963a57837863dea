"""What the NCCL plugin noted about events."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlens.record import layout
from commlens.record.column import Column, Integers
from commlens.record.fields import text

ABANDONED = "NCCL's communicator was aborted before the op had finished"
_KERNEL, _LAUNCH = map(layout.TIMINGS.index, ("kernel", "launch"))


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


def apply_kernels(
    kernels: NDArray[Any], rows: Integers, columns: dict[str, Column], texts: list[str | None]
) -> None:
    """Adds NCCL's fields to those events, and puts a kernel's own times in place of others."""
    columns["channels"].put(rows, kernels["channels"])
    for name in ("algorithm", "protocol"):
        names, index = np.unique(kernels[name], return_inverse=True)
        columns[name].put(rows, len(texts) + index)
        texts += [text(value).lower() or None for value in names.tolist()]

    # An event that failed stays so, and one that was seen to end needs no word from the proxy.
    status, outcome = columns["status"].values[rows], layout.STATUS.of(kernels["stamp"])
    unsettled = (status == layout.PENDING) | (columns["timing"].values[rows] == _LAUNCH)
    taken = (status != layout.FAILED) & ((outcome == layout.OK) | unsettled)
    taken &= outcome < len(layout.STATUSES)
    kernels, rows, outcome = kernels[taken], rows[taken], outcome[taken]

    columns["status"].put(rows, outcome)
    columns["timing"].put(rows, _KERNEL)
    started = kernels["start_ns"] != 0
    columns["start_ns"].valid[rows] = False
    columns["start_ns"].put(rows[started], kernels["start_ns"][started])
    columns["end_ns"].put(rows[outcome == layout.OK], kernels["end_ns"][outcome == layout.OK])
    columns["error"].put(rows[outcome == layout.FAILED], len(texts))
    texts.append(ABANDONED)


def read_progress(kernels: NDArray[Any], links: NDArray[Any]) -> list[Progress]:
    """There are only as many as the process has connections."""
    rows = [
        Progress(number, channel, status)
        for number, status, kernel in _notes(kernels[kernels["running_channels"] != 0])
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
