"""Reads commlens's own records into tables."""

import contextlib
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from commlens.errors import InputError
from commlens.record import layout
from commlens.record.column import Column
from commlens.record.decoding import TEXT_COLUMNS, Record, decode
from commlens.record.header import Header, check_size, parse_header
from commlens.record.image import take_image
from commlens.tables import CALL_SCHEMA, PROGRESS_SCHEMA


@dataclass(frozen=True)
class RecordFile:
    path: Path
    header: Header


def has_magic(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(layout.MAGIC)) == layout.MAGIC
    return False


def open_record(path: Path) -> RecordFile:
    with _naming(path), path.open("rb") as file:
        header = parse_header(file.read(layout.HEADER_BYTES))
        check_size(header, path.stat().st_size)  # after the header, since a live file grows
    return RecordFile(path, header)


def read_record(path: Path) -> Record:
    with _naming(path), path.open("rb") as file:
        while True:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            try:
                return decode(take_image(memory))
            except InputError:
                if memory.size() <= len(memory):  # else it grew just after we mapped it
                    raise


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path} can't be used: {error}") from error
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}") from error


def launches_of(record: Record, first_call: int) -> pl.DataFrame:
    """`first_call` is where the record's calls will start in the table of all calls."""
    frame = pl.DataFrame([_series(name, column) for name, column in record.columns.items()])
    return frame.with_columns(
        pl.col("call") + first_call,
        pl.lit(record.header.rank, pl.Int64).alias("process"),
        pl.col("future_taken").cast(pl.Boolean),
        _lookup(frame["status"], layout.STATUSES),
        _lookup(frame["timing"], layout.TIMINGS),
        *(_lookup(frame[name], record.texts) for name in TEXT_COLUMNS),
    )


def calls_of(record: Record) -> pl.DataFrame:
    columns = {name: [call[name] for call in record.calls] for name in CALL_SCHEMA}
    return pl.DataFrame(columns, schema=CALL_SCHEMA)


def steps_of(record: Record) -> pl.DataFrame:
    rank = np.full(len(record.steps), record.header.rank)
    return pl.DataFrame({"rank": rank, "step": record.steps, "end_ns": record.step_ends_ns})


def progress_of(record: Record) -> pl.DataFrame:
    rows = [(record.header.rank, *row) for row in record.progress]
    return pl.DataFrame(rows, schema=PROGRESS_SCHEMA, orient="row")


def _series(name: str, column: Column) -> pl.Series:
    return pl.Series(name, column.values).set(pl.Series(~column.valid), None)


def _lookup(indexes: pl.Series, names: Sequence[str | None]) -> pl.Series:
    return pl.Series(indexes.name, names, pl.String).gather(indexes)
