"""From record files to the tables of one attempt."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from commlens.errors import InputError, nothing_usable
from commlens.readers.attempts import choose_attempt, may_be_mixed, split_attempts
from commlens.readers.files import Tick
from commlens.readers.liveness import Watcher, is_local
from commlens.readers.record_file import RecordFile, open_record, read_record
from commlens.record import layout
from commlens.record.decoding import TEXT_COLUMNS, Record
from commlens.tables import CALL_SCHEMA, PROGRESS_SCHEMA, Life, Process, Tables, frame_of
from commlens.wording import plural

_LEAST_KEPT = 1000  # events of each rank, whatever the budget


def read_records(
    paths: Sequence[Path],
    warnings: list[str],
    attempt: int | None,
    budget: int | None,
    watcher: Watcher,
    tick: Tick,
) -> Tables:
    """With a `budget` of events, each rank gives its share of them: its newest."""
    files = _choose_attempt(_open_all(paths, warnings), attempt, warnings)
    lives = watcher.observe(files)
    last = None if budget is None else max(budget // len(files), _LEAST_KEPT)
    records = []
    for file in files:
        tick(file.header.record_bytes)
        try:
            records.append(record := _read_latest(file, lives[file.header.id], last))
        except InputError as error:
            warnings.append(str(error))
            continue
        if record.damaged:
            warnings.append(f"{file.path} is damaged: {plural(record.damaged, 'event')} left out")
    if not records:
        raise nothing_usable(warnings)
    return _tables(records, lives, warnings)


def _open_all(paths: Sequence[Path], warnings: list[str]) -> list[RecordFile]:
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


def _choose_attempt(
    files: list[RecordFile], attempt: int | None, warnings: list[str]
) -> list[RecordFile]:
    attempts = split_attempts(files)
    chosen = attempts[
        choose_attempt([each.created_unix_ns for each in attempts], attempt, warnings)
    ]
    if may_be_mixed(chosen, attempts):
        warnings.append(
            "Two jobs of the same size and port recorded here at the same time, so their ranks "
            "may be mixed up. Name one job's files instead of the directory"
        )
    return [chosen.files[rank] for rank in sorted(chosen.files)]


def _read_latest(file: RecordFile, life: Life, last: int | None) -> Record:
    """The kernel flushes a dead process's record, which then knows more than its mirror."""
    original = file.path.with_suffix("")
    if file.is_mirror and (life is not Life.RUNNING or not file.path.exists()):
        try:
            if open_record(original).header.heartbeat_ns >= file.header.heartbeat_ns:
                return read_record(original, last)
        except InputError:
            pass  # its host went down with it
    return read_record(file.path, last)


def _tables(records: Sequence[Record], lives: dict[str, Life], warnings: list[str]) -> Tables:
    generations = [max((group.generation for group in each.groups), default=0) for each in records]
    newest = max(generations)
    calls: list[dict[str, Any]] = []
    for record, generation in zip(records, generations, strict=True):
        # A rank that came late may have missed whole worlds, and then its group ids are wrong.
        astray = record.header.late_import and generation != newest
        calls += (
            [call | {"seq_aligned": False} for call in record.calls] if astray else record.calls
        )
    ranks = [record.header.rank for record in records]
    steps = {
        "rank": np.repeat(ranks, [len(record.steps) for record in records]),
        "step": np.concatenate([record.steps for record in records]),
        "end_ns": np.concatenate([record.step_ends_ns for record in records]),
    }
    progress = [(record.header.rank, *row) for record in records for row in record.progress]
    groups = itertools.chain.from_iterable(record.groups for record in records)
    return Tables(
        launches=_launches(records),
        calls=frame_of(calls, CALL_SCHEMA),
        steps=pl.DataFrame(steps).with_columns(start_ns=pl.lit(None, pl.Int64)),
        progress=pl.DataFrame(progress, schema=PROGRESS_SCHEMA, orient="row"),
        processes=tuple(_process(record, lives[record.header.id]) for record in records),
        world_size=records[0].header.world_size,
        members={group.id: group.member_runs for group in groups if group.member_runs},
        warnings=tuple(warnings),
    )


def _process(record: Record, life: Life) -> Process:
    header = record.header
    return Process(
        rank=header.rank,
        host=header.host,
        clock=f"{header.boot_id or header.host} {header.time_namespace_offset_ns}",
        life=Life.EXITED if header.state == layout.State.EXITED else life,
        pid=header.pid,
        exit_code=header.exit_code,
        seen_ns=header.heartbeat_ns,
        unix_offset_ns=header.heartbeat_unix_ns - header.heartbeat_ns,
        steps=header.steps,
        dropped=record.dropped,
        pause=header.pause,
    )


def _launches(records: Sequence[Record]) -> pl.DataFrame:
    lengths = [len(record) for record in records]

    def firsts(counts: list[int]) -> pl.Series:
        return pl.Series(np.repeat(np.cumsum([0, *counts[:-1]]), lengths))

    def column(name: str) -> pl.Series:
        parts = [record.columns[name] for record in records]
        valid = np.concatenate([part.valid for part in parts])
        if not valid.any():
            return pl.Series(name, dtype=pl.Int64).extend_constant(None, len(valid))
        values = pl.Series(name, np.concatenate([part.values for part in parts]))
        return values if valid.all() else values.set(pl.Series(~valid), None)

    def lookup(indexes: pl.Series, names: Sequence[str | None]) -> pl.Series:
        return pl.Series(indexes.name, names, pl.String).gather(indexes)

    frame = pl.DataFrame([column(name) for name in records[0].columns])
    texts = [text for record in records for text in record.texts]
    first_text = firsts([len(record.texts) for record in records])
    return frame.with_columns(
        frame["call"] + firsts([len(record.calls) for record in records]),
        pl.Series("process", np.repeat([record.header.rank for record in records], lengths)),
        pl.col("future_taken").cast(pl.Boolean),
        lookup(frame["status"], layout.STATUSES),
        lookup(frame["timing"], layout.TIMINGS),
        *(lookup(frame[name] + first_text, texts) for name in TEXT_COLUMNS),
    )
