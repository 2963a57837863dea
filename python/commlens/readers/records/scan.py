"""Reads a batch of record files, and keeps what the tables need. It may run in another process.

That may be a fork, so nothing here calls Polars.
"""

import functools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from commlens.errors import InputError
from commlens.readers.records.calls import CallRows, rows_of
from commlens.readers.records.file import (
    Newest,
    RecordFile,
    index_copy,
    is_local,
    map_image,
    read_image,
    read_index,
    read_record,
)
from commlens.readers.records.liveness import PATIENCE_S, age_ns
from commlens.readers.records.membership import part_in
from commlens.readers.records.ranges import optimizer_rounds, ranges_frame, read_ranges
from commlens.readers.records.ray import was_dismissed
from commlens.readers.records.store import OnDiskRecord
from commlens.record import layout
from commlens.record.calls import Call
from commlens.record.column import Integers
from commlens.record.decoding import Record
from commlens.record.header import Header
from commlens.record.history import NO_MILESTONES, Milestones, milestones_of
from commlens.record.image import without_events
from commlens.record.launches import Piece
from commlens.record.layout import Image
from commlens.record.stacks import Stack
from commlens.tables.process import Elsewhere, Process, ProcessState
from commlens.tables.schemas import lines_of
from commlens.tables.store import SparseIndex
from commlens.unseen import ways_in
from commlens.wording import plural

_LEAST_LEFT_ON_DISK = 300  # events; fewer are not worth opening the file again for
FINAL_STATES = (ProcessState.EXITED, ProcessState.KILLED, ProcessState.SAVED)

Batch = Sequence[tuple[RecordFile, ProcessState]]


class Options(NamedTuple):
    """What is the same for all batches of one reading."""

    directory: Path  # that relative paths start from, since a worker has another
    newest: Newest | None
    lazy: bool  # the events of a process that has ended stay in its file
    joined_as: str | None = None  # the world to read, unless that is each process's own
    splits_worlds: bool = False  # its processes' other worlds are read apart
    copies: Path | None = None  # a folder in which those of the other processes stay


class ScannedRecord(NamedTuple):
    """What is kept of one record, apart from the rows that it adds to the tables."""

    process: Process
    events: Piece | OnDiskRecord
    sparse_index: SparseIndex
    read_ranges: Callable[[], pl.DataFrame]
    read_image: Callable[[], Image]
    has_phases: bool  # or may have, if only its tail was read
    late_import: bool
    generation: int  # of its newest world
    is_counted: bool  # its totals cover all its events


@dataclass
class Scan:
    """The result of reading a batch. Its rows are those of all its records, in their order."""

    records: list[ScannedRecord] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    calls: Sequence[CallRows] = ()
    totals: bytearray = field(default_factory=bytearray)  # as JSON Lines
    steps: list[Integers] = field(default_factory=list)  # rank, step and end_ns
    optimizer_steps: list[Integers] = field(default_factory=list)
    progress: list[tuple[Any, ...]] = field(default_factory=list)
    members: dict[str, tuple[range, ...]] = field(default_factory=dict)
    stacks: dict[int, Stack] = field(default_factory=dict)
    milestones: Milestones = NO_MILESTONES  # of the first record


def scan_batch(options: Options, batch: Batch) -> Scan:
    scan, calls = Scan(), list[Call]()
    for file, state in batch:
        path = file.path if file.path.is_absolute() else options.directory / file.path
        try:
            record, scanned = _read(RecordFile(path, file.header, file.inode), state, options)
        except InputError as error:
            scan.warnings.append(str(error).replace(str(path), str(file.path), 1))
            continue
        if record.damaged:
            left_out = plural(record.damaged, "event")
            scan.warnings.append(f"{file.path} is damaged: {left_out} left out")
        rank = record.header.rank
        scan.milestones = scan.milestones if scan.records else milestones_of(record.milestones)
        scan.records.append(scanned)
        calls += record.calls
        scan.totals += lines_of(record.totals)
        scan.steps.append(np.array([record.steps * 0 + rank, record.steps, record.step_ends_ns]).T)
        scan.optimizer_steps.append(optimizer_rounds(rank, record.ranges))
        scan.progress += [(rank, *row) for row in record.progress]
        scan.members |= {each.id: each.member_runs for each in record.groups if each.member_runs}
        scan.stacks |= record.stacks
    scan.calls = rows_of(calls)
    if scan.records:  # one array is quicker to send than hundreds
        scan.steps = [np.concatenate(scan.steps)]
        scan.optimizer_steps = [np.concatenate(scan.optimizer_steps)]
    return scan


def _read(file: RecordFile, state: ProcessState, options: Options) -> tuple[Record, ScannedRecord]:
    path = file.path
    index = None
    if options.lazy and file.header.events >= _LEAST_LEFT_ON_DISK:
        index = read_index(file) if state in FINAL_STATES else None
        if index is None and options.copies:
            path = options.copies / uuid.uuid4().hex
            index = index_copy(file, path)
    record = read_record(file, options.newest) if index is None else index
    elsewhere = None
    if options.splits_worlds and record.header.joined:
        record, elsewhere = part_in(record, options.joined_as)
    events: Piece | OnDiskRecord = record.piece
    header, process = record.header, _process(record, state, elsewhere)
    ranges = functools.partial(ranges_frame, header.rank, record.ranges, record.range_names)
    image: Callable[[], Image] = functools.partial(read_image, str(path))
    has_phases = record.has_phases or options.newest is not None
    if record.zones is not None:
        events = OnDiskRecord(path, header.record_bytes, record.zones, record.piece.legend)
        ranges = functools.partial(read_ranges, path) if len(record.ranges) else ranges
        image = functools.partial(map_image, str(path))
    elif options.newest is None and (process.is_sampled or record.set_up.last or has_phases):
        image = without_events(record.image).view
    indexed = record.piece.events[:: 1 if record.thinned else SparseIndex.stride(len(record))]
    return record, ScannedRecord(
        process=process,
        events=events,
        sparse_index=SparseIndex(
            len(record), layout.NUMBER.of(indexed[:, 0]), indexed[:, 1].astype(np.int64)
        ),
        read_ranges=ranges,
        read_image=image,
        has_phases=has_phases,
        late_import=header.late_import,
        generation=max((group.generation for group in record.groups), default=0),
        is_counted=bool(record.totals) or not header.events,
    )


def _process(record: Record, state: ProcessState, elsewhere: Elsewhere | None) -> Process:
    header = record.header
    lags = header.is_being_kept
    local = is_local(header)
    if (
        lags
        and local
        and state is ProcessState.RUNNING
        and age_ns(header, header.seen_ns) > PATIENCE_S * 1e9
    ):
        state = ProcessState.SAVED
    has_ended = state in (ProcessState.EXITED, ProcessState.KILLED)
    if is_dismissed := has_ended and was_dismissed(record):
        state = ProcessState.EXITED
    idle_until_ns = header.idle_until_ns or header.seen_ns
    return Process(
        rank=header.rank,
        host=header.host,
        clock=f"{header.boot_id or header.host} {header.time_namespace_offset_ns}",
        state=ProcessState.EXITED if header.state == layout.State.EXITED else state,
        pid=header.pid,
        exit_code=None if is_dismissed else header.exit_code,
        seen_ns=header.seen_ns,
        end_error_s=_end_error_ns(header) / 1e9 if state is ProcessState.KILLED and not lags else 0,
        is_end_exact=header.ended_before_ns > 0,
        signal=header.signal or None,
        suspended_ns=header.suspended_ns,
        resumed_ns=header.resumed_ns,
        unix_offset_ns=header.unix_offset_ns,
        steps=header.steps,
        dropped=record.dropped,
        pause=header.pause,
        sampling=header.sampling,
        world_size=header.world_size,
        rendezvous=header.rendezvous,
        set_up=record.set_up,
        lag_s=(header.keep_period_ns + header.beat_period_ns) / 1e9 * lags,
        has_one_queue=header.hardware_queues == 1,
        unseen=ways_in(header.unseen),
        is_silent=lags and not local and state is ProcessState.KILLED,
        started_ns=header.started_ns,
        is_ray_worker=header.is_ray_worker,
        idle_ns=(header.idle_since_ns, idle_until_ns) if header.idle_since_ns else None,
        elsewhere=elsewhere,
        incidents=record.incidents,
        updates=record.updates,
        exception=record.exception,
    )


def _end_error_ns(header: Header) -> int:
    """Until its keeper has noted a death, there is only the last heartbeat."""
    if not header.ended_before_ns:
        return header.beat_period_ns
    return max(header.ended_before_ns - header.seen_ns, 0)
