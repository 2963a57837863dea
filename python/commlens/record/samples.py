"""Where a process's threads were over time, as its sampler saw it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from commlens.record import layout
from commlens.record.column import Integers
from commlens.record.definitions import DamagedError, Definitions
from commlens.record.header import parse_header
from commlens.record.image import markers_of
from commlens.record.layout import Image, MarkerKind
from commlens.record.stacks import Stack
from commlens.record.wait_notes import WaitNote, wait_notes_of


@dataclass(frozen=True)
class ThreadRuns:
    """The runs of samples in which a thread's stack stayed the same. Each lasts until the next."""

    id: int  # the kernel's
    name: str
    start_ns: Integers
    stack: Integers  # for `Samples.stack`
    cpu_share: NDArray[np.float64]
    wait_share: NDArray[np.float64]  # ready to run, but without a CPU


@dataclass(frozen=True)
class Samples:
    """The stack samples of one process, by thread."""

    threads: list[ThreadRuns]
    until_ns: int  # when the last sample was taken
    period_s: float
    stack: Callable[[int], Stack | None]  # looks up an entry of `ThreadRuns.stack`
    waits: tuple[WaitNote, ...]  # from the last time that the process stood still


def samples_of(image: Image) -> Samples:
    """Decodes the samples in a record."""
    header = parse_header(image[: layout.HEADER_BYTES].tobytes())
    definitions = Definitions(image, header)
    cells = markers_of(image, MarkerKind.SAMPLES).view(layout.SAMPLES)[:, 0]
    cells = cells[np.argsort(layout.NUMBER.of(cells["stamp"]), kind="stable")]

    # A thread that has changed its name has several definitions.
    defined, which = np.unique(cells["thread"], return_inverse=True)
    ids, names = np.full(len(defined), -1), {}
    for index, cell in enumerate(defined.tolist()):
        with contextlib.suppress(DamagedError):
            ids[index], names[index] = definitions.thread(cell)
    order = np.argsort(ids[which], kind="stable")
    threads = [
        _runs(int(ids[which[rows[-1]]]), names[which[rows[-1]]], cells[rows])
        for rows in np.split(order, np.flatnonzero(np.diff(ids[which][order])) + 1)
        if len(rows) and which[rows[-1]] in names and layout.COUNT.of(cells["stamp"][rows]).any()
    ]
    period_s, waits = header.sample_period_ns / 1e9, wait_notes_of(image, definitions)
    return Samples(threads, header.sampled_ns, period_s, definitions.stack, waits)


def _runs(thread_id: int, name: str, cells: NDArray[np.void]) -> ThreadRuns:
    filled = np.arange(cells["stacks"].shape[1]) < layout.COUNT.of(cells["stamp"])[:, None]
    lengths_ms = np.column_stack([layout.NUMBER.of(cells["stamp"]), cells["lengths_ms"]])
    start_ms = np.maximum.accumulate(lengths_ms.cumsum(axis=1)[filled]).clip(max=2**42)
    shares = cells["shares"][filled]
    return ThreadRuns(
        id=thread_id,
        name=name,
        start_ns=start_ms * 10**6,
        stack=cells["stacks"][filled].astype(np.int64),
        cpu_share=(shares & 15) / layout.WHOLE_SHARE,
        wait_share=(shares >> 4) / layout.WHOLE_SHARE,
    )
