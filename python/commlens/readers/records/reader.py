"""Turns record files into the tables of one attempt."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from commlens.errors import InputError, nothing_usable
from commlens.readers.attempts import choose_attempt
from commlens.readers.common import RECORDER_ADVICE
from commlens.readers.progress import Tick
from commlens.readers.protocol import Request
from commlens.readers.records.calls import CallTable
from commlens.readers.records.details import RecordDetails
from commlens.readers.records.file import CopyError, Newest, RecordFile, open_record
from commlens.readers.records.liveness import Watcher
from commlens.readers.records.scan import FINAL_STATES, Batch, Options, Scan, scan_batch
from commlens.readers.records.store import RecordStore
from commlens.readers.records.worlds import JobRecords, World, split_jobs
from commlens.readers.scratch import ScratchFolder
from commlens.record import layout
from commlens.tables.job import Tables
from commlens.tables.process import Process, ProcessState
from commlens.tables.schemas import (
    CALL_SCHEMA,
    OPTIMIZER_SCHEMA,
    PROGRESS_SCHEMA,
    TOTAL_SCHEMA,
    frame_of_lines,
)
from commlens.workers import Cluster, Threads, Workers

_LEAST_KEPT = 1000  # events of each rank, whatever the budget, so that the ranks' parts overlap
# Each attempt in the table of attempts costs a diagnosis, of about this many events.
_MOST_OTHER_ATTEMPTS, _OTHER_ATTEMPT_EVENTS = 50, 500_000
_BATCH_BYTES = 2**24  # small files share a task up to this size, to spread a task's own cost
# Only events are read by NumPy. With under 2 MiB of them in a file, threads contend for the GIL.
_FEW_EVENTS = 2**21 // layout.CELL_BYTES
_MOST_LIVE_EVENTS = 500_000  # of running processes, that are held in memory: under 30 MiB


def read_records(paths: Sequence[Path], request: Request) -> Tables:
    """With a budget of events, each rank gives its share of them: its newest.

    With workers, they read the files, and the events of a process that has ended stay there. Those
    of a long job that still runs go to copies of the files.
    """
    warnings, watcher = request.warnings, Watcher()
    jobs = split_jobs(open_records(paths, warnings))
    index = choose_attempt([each.created_unix_ns for each in jobs], request.attempt, warnings)
    if jobs[index].may_be_mixed:
        warnings.append(
            "Two jobs of the same size and port recorded here at the same time, so their ranks "
            "may be mixed up. Name one job's files instead of the directory"
        )

    def read_other(at: int) -> Tables:
        quiet = Request(None, _OTHER_ATTEMPT_EVENTS, None, [], lambda _: None)
        return _read_job(jobs[at], at, watcher, quiet)

    # A run that finished is over, so the attempts of this one lie between two such.
    ends = [at for at, job in enumerate(jobs) if _has_finished(job)]
    first = max([index - _MOST_OTHER_ATTEMPTS, 0, *(at + 1 for at in ends if at < index)])
    last = min([index + _MOST_OTHER_ATTEMPTS, len(jobs) - 1, *(at for at in ends if at >= index)])
    return dataclasses.replace(
        _read_job(jobs[index], index, watcher, request),
        earlier_attempts=[functools.partial(read_other, at) for at in range(first, index)],
        later_attempts=[functools.partial(read_other, at + 1) for at in range(index, last)],
    )


def _has_finished(job: JobRecords) -> bool:
    return all(file.header.exit_code == 0 for file in job.files)


def _read_job(job: JobRecords, index: int, watcher: Watcher, request: Request) -> Tables:
    states, chosen = watcher.observe(job.files), job.world(request.world)
    newest = None if request.budget is None else share_of(request.budget, len(job.files))
    tables = read_world(
        job, chosen, states, newest, request.warnings, request.tick, request.workers
    )
    others = []
    for world in (each for each in job.worlds if each is not chosen):
        try:
            others.append(read_world(job, world, states, newest, [], workers=request.workers))
        except InputError as error:
            request.warnings.append(f"The world {world.name} is left out: {error}")
    return dataclasses.replace(
        tables, other_worlds=tuple(others), attempt=index + 1, warnings=tuple(request.warnings)
    )


def share_of(events: int, ranks: int) -> Newest:
    return Newest(max(events // ranks, _LEAST_KEPT))


def read_world(
    job: JobRecords,
    world: World,
    states: Mapping[str, ProcessState],
    newest: Newest | None,
    warnings: list[str],
    tick: Tick = lambda _: None,
    workers: Workers | None = None,
) -> Tables:
    """Reads the records of one world. `states` has their processes' states, by record id."""
    chosen, is_named = world.records, len(job.worlds) > 1
    files = [chosen.files[rank] for rank in sorted(chosen.files)]
    lazy = workers is not None and newest is None
    live = sum(_events_in(file) for file in files if states[file.header.id] not in FINAL_STATES)
    try:
        copies = ScratchFolder() if lazy and live > _MOST_LIVE_EVENTS else None
    except OSError as error:
        raise _no_copies(error.strerror or error) from error
    folder = copies.path if copies else None
    options = Options(Path.cwd(), newest, lazy, world.joined_as, is_named, folder)
    small = sum(map(_events_in, files)) < _FEW_EVENTS * len(files)
    small = small or bool(newest and newest.tail_only)
    # A cluster's other hosts can't see the copies, so those are made and read here.
    reads_here = copies is not None and isinstance(workers, Cluster)
    workers = Threads() if workers is None or reads_here else workers
    if small and isinstance(workers, Threads):
        workers = workers.for_python(work_ms=len(files) * (newest is None))
    batches = list(_batches(files, states))

    def scans() -> Iterator[Scan]:
        for batch, scan in zip(batches, workers.map(scan_batch, options, batches), strict=True):
            tick(sum(file.header.record_bytes for file, _ in batch))
            yield scan

    twins = scan_batch(
        Options(options.directory, Newest(0), lazy=False),
        [(each, states[each.header.id]) for each in chosen.twins],
    )
    try:
        twin_processes = [each.process for each in twins.records]
        tables = _tables(scans(), twin_processes, warnings, copies, reads_here=reads_here)
    except CopyError as error:
        raise _no_copies(error) from error
    if not is_named:
        return tables
    names = {rank: job.process_names[file.header.id] for rank, file in chosen.files.items()}
    return dataclasses.replace(
        tables,
        calls=tables.calls.select(*CALL_SCHEMA).with_columns(world=pl.lit(world.name)),
        processes=tuple(
            dataclasses.replace(each, name=names.get(each.rank)) for each in tables.processes
        ),
        world=world.name,
        role=world.role,
        is_joined=world.joined_as is not None,
    )


def _no_copies(reason: object) -> InputError:
    return InputError(
        f"copying the running job's records under TMPDIR failed ({reason}): set TMPDIR to a folder "
        "with room for them, or use `commlens check --newest`"
    )


def _events_in(file: RecordFile) -> int:
    return min(file.header.events, file.header.cells)


def _batches(files: Sequence[RecordFile], states: Mapping[str, ProcessState]) -> Iterator[Batch]:
    batch, size_bytes = [], 0
    for file in files:
        batch.append((file, states[file.header.id]))
        size_bytes += file.header.record_bytes
        if size_bytes >= _BATCH_BYTES or file is files[-1]:
            yield batch
            batch, size_bytes = [], 0


def open_records(paths: Sequence[Path], warnings: list[str]) -> list[RecordFile]:
    """Reads the headers, and warns of the files that can't be used.

    Format 1 kept a second copy for other hosts. Either of the two serves if the other is damaged.
    """
    files, problems = [], {}
    for path in paths:
        try:
            files.append(open_record(path))
        except InputError as error:
            problems[str(path).removesuffix(layout.MIRROR_SUFFIX)] = str(error)
    opened = {str(file.path).removesuffix(layout.MIRROR_SUFFIX) for file in files}
    warnings += [problem for name, problem in problems.items() if name not in opened]
    if not files:
        raise nothing_usable(warnings)
    return files


def _tables(
    scans: Iterable[Scan],
    twins: Sequence[Process],
    warnings: list[str],
    copies: ScratchFolder | None,
    *,
    reads_here: bool,
) -> Tables:
    whole, call_rows, total_rows = Scan(), CallTable(), []
    for scan in scans:
        warnings += scan.warnings
        call_rows.add(scan.calls)
        total_rows.append(frame_of_lines(bytes(scan.totals), TOTAL_SCHEMA))
        whole.milestones = whole.milestones if whole.records else scan.milestones
        whole.records += scan.records
        whole.steps += scan.steps
        whole.optimizer_steps += scan.optimizer_steps
        whole.progress += scan.progress
        whole.members |= scan.members
        whole.stacks |= scan.stacks
        del scan  # whose calls take as much memory as their table will
    if not (records := whole.records):
        raise nothing_usable(warnings)

    counts = [len(record.events.legend.call_cells) for record in records]
    firsts = np.cumsum([0, *counts[:-1]]).tolist()
    events = [
        record.events._replace(legend=record.events.legend._replace(first_call=first))
        for record, first in zip(records, firsts, strict=True)
    ]
    # A rank that came late may have missed whole worlds, and then its group ids are wrong.
    newest = max(record.generation for record in records)
    misnumbered = [record.late_import and record.generation != newest for record in records]
    calls, totals = call_rows.frame(), pl.concat(total_rows, rechunk=True)
    steps = pl.DataFrame(np.concatenate(whole.steps), ["rank", "step", "end_ns"], orient="row")
    processes = tuple(record.process for record in records)
    details = [
        RecordDetails(record.process.rank, record.read_image, record.has_phases)
        for record in records
    ]
    return Tables(
        store=RecordStore(events, [record.sparse_index for record in records], reads_here),
        calls=calls.with_columns(calls["seq_aligned"] & ~pl.Series(np.repeat(misnumbered, counts))),
        steps=steps.with_columns(start_ns=pl.lit(None, pl.Int64)),
        optimizer_steps=pl.DataFrame(
            np.concatenate(whole.optimizer_steps), OPTIMIZER_SCHEMA, orient="row"
        ),
        range_readers=[record.read_ranges for record in records],
        phase_readers=[each.phases for each in details],
        summary_readers=[each.summaries for each in details],
        sample_readers=[each.samples for each in details],
        new_group_readers=[each.new_group for each in details],
        stacks=whole.stacks,
        milestones=whole.milestones,
        progress=pl.DataFrame(whole.progress, schema=PROGRESS_SCHEMA, orient="row"),
        totals=totals if all(record.is_counted for record in records) else totals.clear(),
        processes=processes,
        twins=tuple(twins),
        world_size=max(processes[0].world_size or 0, processes[-1].rank + 1),
        members=whole.members,
        advice=RECORDER_ADVICE,
        scratch=copies,
        warnings=tuple(warnings),
    )
