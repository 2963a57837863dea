"""From record files to the tables of one attempt."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from commlens.errors import InputError, nothing_usable
from commlens.readers.attempts import Attempt, choose_attempt, may_be_mixed, split_attempts
from commlens.readers.files import Tick
from commlens.readers.liveness import PATIENCE_S, Watcher
from commlens.readers.record_file import (
    Newest,
    RecordFile,
    is_local,
    open_record,
    read_image,
    read_index,
    read_record,
)
from commlens.readers.record_ranges import optimizer_rounds, ranges_frame, read_ranges
from commlens.readers.record_store import OnDiskRecord, RecordStore
from commlens.record import layout
from commlens.record.column import Integers
from commlens.record.decoding import Record
from commlens.record.header import Header
from commlens.record.image import without_events
from commlens.record.launches import Piece
from commlens.record.layout import Image
from commlens.record.notes import Progress
from commlens.record.stacks import Stack
from commlens.tables.job import Life, Process, Tables
from commlens.tables.schemas import (
    CALL_SCHEMA,
    OPTIMIZER_SCHEMA,
    PROGRESS_SCHEMA,
    TOTAL_SCHEMA,
    frame_of_lines,
    lines_of,
)
from commlens.tables.store import Marks
from commlens.wording import plural
from commlens.workers import Threads, Workers

_LEAST_KEPT = 1000  # events of each rank, whatever the budget
_LEAST_LEFT_ON_DISK = 300  # events; fewer are not worth opening the file again for
_BATCH_BYTES = 2**24  # of small files, for one task
_SMALL_BYTES = 2**21  # on which threads would only contend for the GIL


@dataclass(frozen=True)
class _Scanned:
    """What is kept of a record."""

    path: Path
    header: Header
    process: Process
    events: Piece | OnDiskRecord
    marks: Marks
    calls: bytes  # these two as JSON Lines
    totals: bytes
    generation: int
    members: dict[str, tuple[range, ...]]
    steps: Integers
    step_ends_ns: Integers
    optimizer_steps: Integers
    read_ranges: Callable[[], pl.DataFrame]
    read_image: Callable[[], Image]
    stacks: dict[int, Stack]
    progress: list[Progress]
    damaged: int


def read_records(
    paths: Sequence[Path],
    warnings: list[str],
    attempt: int | None,
    budget: int | None,
    tick: Tick,
    workers: Workers | None,
) -> Tables:
    """With a `budget` of events, each rank gives its share of them: its newest.

    With `workers`, they read the files, and the events of a process that has ended stay there.
    """
    chosen = _choose_attempt(open_records(paths, warnings), attempt, warnings)
    lives = Watcher().observe([*chosen.files.values(), *chosen.twins])
    newest = None if budget is None else share_of(budget, len(chosen.files))
    return read_attempt(chosen, lives, newest, warnings, tick, workers)


def share_of(events: int, ranks: int) -> Newest:
    return Newest(max(events // ranks, _LEAST_KEPT))


def read_attempt(
    chosen: Attempt,
    lives: Mapping[str, Life],
    newest: Newest | None,
    warnings: list[str],
    tick: Tick = lambda _: None,
    workers: Workers | None = None,
) -> Tables:
    """`lives` are by the records' ids."""
    files = [chosen.files[rank] for rank in sorted(chosen.files)]
    batches = list(_batches(files, lives))
    options = newest, workers is not None and newest is None
    small = sum(file.header.record_bytes for file in files) < _SMALL_BYTES * len(files)
    small = small or bool(newest and newest.tail_only)
    workers = workers or Threads()
    if small and isinstance(workers, Threads):
        workers = workers.for_python(work_ms=len(files) * (newest is None))
    results = workers.map(_scan_all, options, batches)

    records = []
    for batch, scanned in zip(batches, results, strict=True):
        tick(sum(file.header.record_bytes for file, _, _ in batch))
        for record in scanned:
            if isinstance(record, str):
                warnings.append(record)
                continue
            records.append(record)
            if record.damaged:
                left_out = plural(record.damaged, "event")
                warnings.append(f"{record.path} is damaged: {left_out} left out")
    if not records:
        raise nothing_usable(warnings)
    twins = _scan_all(
        (Newest(0), False), [(each, each.path, lives[each.header.id]) for each in chosen.twins]
    )
    return _tables(records, [each.process for each in twins if not isinstance(each, str)], warnings)


_Batch = list[tuple[RecordFile, Path, Life]]  # with the path that holds in any directory


def _batches(files: Sequence[RecordFile], lives: Mapping[str, Life]) -> Iterator[_Batch]:
    batch: _Batch = []
    size_bytes, here = 0, Path.cwd()
    for file in files:
        batch.append((file, here / file.path, lives[file.header.id]))
        size_bytes += file.header.record_bytes
        if size_bytes >= _BATCH_BYTES or file is files[-1]:
            yield batch
            batch, size_bytes = [], 0


def _scan_all(options: tuple[Newest | None, bool], batch: _Batch) -> list[_Scanned | str]:
    """A text says why a file can't be used."""
    results: list[_Scanned | str] = []
    for file, path, life in batch:
        try:
            results.append(_scan(file, path, life, *options))
        except InputError as error:
            results.append(str(error).replace(str(path), str(file.path), 1))
    return results


def _scan(file: RecordFile, path: Path, life: Life, last: Newest | None, lazy: bool) -> _Scanned:
    file = dataclasses.replace(file, path=path)
    final = not file.is_mirror and life in (Life.EXITED, Life.KILLED, Life.SAVED)
    index = (
        read_index(file) if lazy and final and file.header.events >= _LEAST_LEFT_ON_DISK else None
    )
    source, record = (path, index) if index is not None else _read_latest(file, life, last)
    events: Piece | OnDiskRecord = record.piece
    rank = record.header.rank
    ranges = functools.partial(ranges_frame, rank, record.ranges, record.range_names)
    if record.zones is not None:
        events = OnDiskRecord(path, record.header.record_bytes, record.zones, record.piece.legend)
        ranges = functools.partial(read_ranges, path) if len(record.ranges) else ranges
    process = _process(record, life)
    image: Callable[[], Image] = functools.partial(read_image, source)
    if (process.is_sampled or record.set_up.last) and last is None and isinstance(events, Piece):
        image = without_events(record.image).view
    marked = record.piece.events[:: Marks.stride(len(record))]
    return _Scanned(
        path=file.path,
        header=record.header,
        process=process,
        events=events,
        marks=Marks(len(record), layout.NUMBER.of(marked[:, 0]), marked[:, 1].astype(np.int64)),
        calls=lines_of(record.calls),
        totals=lines_of(record.totals),
        generation=max((group.generation for group in record.groups), default=0),
        members={group.id: group.member_runs for group in record.groups if group.member_runs},
        steps=record.steps,
        step_ends_ns=record.step_ends_ns,
        optimizer_steps=optimizer_rounds(rank, record.ranges),
        read_ranges=ranges,
        read_image=image,
        stacks=record.stacks,
        progress=record.progress,
        damaged=record.damaged,
    )


def open_records(paths: Sequence[Path], warnings: list[str]) -> list[RecordFile]:
    """A mirror stands in for another host's record, which may be stale or still blank."""
    files, mirrored = [], set()
    for path in sorted(paths, key=lambda path: path.suffix != layout.MIRROR_SUFFIX):
        try:
            if path not in mirrored:
                files.append(file := open_record(path))
                if file.is_mirror and not is_local(file.header):
                    mirrored.add(path.with_suffix(""))
        except InputError as error:
            if path.suffix != layout.MIRROR_SUFFIX or not path.with_suffix("").exists():
                warnings.append(str(error))
    if not files:
        raise nothing_usable(warnings)
    return files


def _choose_attempt(files: list[RecordFile], attempt: int | None, warnings: list[str]) -> Attempt:
    attempts = split_attempts(files)
    chosen = attempts[
        choose_attempt([each.created_unix_ns for each in attempts], attempt, warnings)
    ]
    if may_be_mixed(chosen, attempts):
        warnings.append(
            "Two jobs of the same size and port recorded here at the same time, so their ranks "
            "may be mixed up. Name one job's files instead of the directory"
        )
    return chosen


def _read_latest(file: RecordFile, life: Life, last: Newest | None) -> tuple[Path, Record]:
    """The kernel flushes a dead process's record, which then knows more than its mirror."""
    original = file.path.with_suffix("")
    if file.is_mirror and (life is not Life.RUNNING or not file.path.exists()):
        try:
            if (newer := open_record(original)).header.heartbeat_ns >= file.header.heartbeat_ns:
                return original, read_record(newer, last)
        except InputError:
            pass  # its host went down with it
    return file.path, read_record(file, last)


def _tables(records: Sequence[_Scanned], twins: Sequence[Process], warnings: list[str]) -> Tables:
    counts = [len(record.events.legend.call_cells) for record in records]
    firsts = np.cumsum([0, *counts[:-1]]).tolist()
    events = [
        record.events._replace(legend=record.events.legend._replace(first_call=first))
        for record, first in zip(records, firsts, strict=True)
    ]
    # A rank that came late may have missed whole worlds, and then its group ids are wrong.
    newest = max(record.generation for record in records)
    astray = [record.header.late_import and record.generation != newest for record in records]
    calls = frame_of_lines(b"".join(record.calls for record in records), CALL_SCHEMA)
    counted = all(record.totals or not record.header.events for record in records)
    ranks = [record.header.rank for record in records]
    steps = {
        "rank": np.repeat(ranks, [len(record.steps) for record in records]),
        "step": np.concatenate([record.steps for record in records]),
        "end_ns": np.concatenate([record.step_ends_ns for record in records]),
    }
    progress = [(record.header.rank, *row) for record in records for row in record.progress]
    return Tables(
        store=RecordStore(events, [record.marks for record in records]),
        calls=calls.with_columns(calls["seq_aligned"] & ~pl.Series(np.repeat(astray, counts))),
        steps=pl.DataFrame(steps).with_columns(start_ns=pl.lit(None, pl.Int64)),
        optimizer_steps=pl.DataFrame(
            np.concatenate([record.optimizer_steps for record in records]),
            OPTIMIZER_SCHEMA,
            orient="row",
        ),
        range_readers=[record.read_ranges for record in records],
        image_readers=[record.read_image for record in records],
        stacks={key: stack for record in records for key, stack in record.stacks.items()},
        progress=pl.DataFrame(progress, schema=PROGRESS_SCHEMA, orient="row"),
        totals=frame_of_lines(b"".join(each.totals for each in records if counted), TOTAL_SCHEMA),
        processes=tuple(record.process for record in records),
        twins=tuple(twins),
        world_size=max(records[0].header.world_size, ranks[-1] + 1),
        members={name: runs for record in records for name, runs in record.members.items()},
        warnings=tuple(warnings),
    )


def _process(record: Record, life: Life) -> Process:
    header = record.header
    lags = header.is_being_kept
    local = is_local(header)
    if lags and local and life is Life.RUNNING and _is_stale(header):
        life = Life.SAVED
    return Process(
        rank=header.rank,
        host=header.host,
        clock=f"{header.boot_id or header.host} {header.time_namespace_offset_ns}",
        life=Life.EXITED if header.state == layout.State.EXITED else life,
        pid=header.pid,
        exit_code=header.exit_code,
        seen_ns=header.heartbeat_ns,
        unix_offset_ns=header.unix_offset_ns,
        steps=header.steps,
        dropped=record.dropped,
        pause=header.pause,
        sampling=header.sampling,
        world_size=header.world_size,
        rendezvous=header.rendezvous,
        set_up=record.set_up,
        lag_s=header.keep_period_ns / 1e9 * lags,
        is_silent=lags and not local and life is Life.KILLED,
    )


def _is_stale(header: Header) -> bool:
    return time.time_ns() - header.heartbeat_unix_ns > PATIENCE_S * 1e9
