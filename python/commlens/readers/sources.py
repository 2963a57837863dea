"""Hands the files at the paths that a user gives to the reader of their format."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from commlens.errors import InputError
from commlens.readers.archives import Unpacker
from commlens.readers.dumps import DumpReader
from commlens.readers.exports import ExportReader
from commlens.readers.logs import LogReader
from commlens.readers.progress import showing_progress
from commlens.readers.protocol import Reader, Request
from commlens.readers.records import RecordReader
from commlens.readers.search import Search
from commlens.readers.traces import TraceReader
from commlens.tables.job import Tables
from commlens.workers import Cluster, Workers

_LOGS = LogReader()
READERS: tuple[Reader, ...] = (
    RecordReader(),
    ExportReader(),
    TraceReader(),
    DumpReader(),
    _LOGS,  # it takes any file that was named, so it comes last
)
"""A file goes to the first reader that recognises it.

Where files of several formats are found, the first format is read that is not a by-product.
"""


def read_tables(
    paths: Iterable[str | os.PathLike[str]],
    attempt: int | None = None,
    budget: int | None = None,
    workers: Workers | None = None,
    world: str | None = None,
) -> Tables:
    """Reads one attempt of a job, in whatever format. `Request` explains the arguments."""
    unpacker = Unpacker()
    try:
        with showing_progress("Looking for files"):
            search = Search(map(Path, paths), READERS, unpacker)
            reader, files, warnings = search.choose()
        if unpacker.scratch and isinstance(workers, Cluster):
            workers = None  # other hosts can't see what was unpacked here
        with showing_progress("Reading", lambda: _bytes_of(files)) as tick:
            tables = reader.read(files, Request(attempt, budget, workers, warnings, tick, world))
            tables = _LOGS.add_to(tables, search.beside(_LOGS), tick)
        if world not in (None, tables.world):
            raise InputError(
                f"there is no world {world}: the job has only one, which needs no name"
            )
    except InputError as error:
        if not unpacker.scratch:
            raise
        unpacker.scratch.remove()
        raise InputError(unpacker.as_given(str(error))) from error
    # A file's name need not be UTF-8.
    texts = (unpacker.as_given(each).encode(errors="backslashreplace") for each in tables.warnings)
    return dataclasses.replace(
        tables, warnings=tuple(map(bytes.decode, texts)), scratch=(unpacker.scratch, tables.scratch)
    )


def _bytes_of(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files if path.exists())


def find_records(directory: Path) -> tuple[list[Path], list[str]]:
    """Finds only records, which alone can be followed while their job runs, and the warnings."""
    reader, paths, warnings = Search([directory], READERS, None).choose()
    return paths if isinstance(reader, RecordReader) else [], warnings


def is_input(file: Path, paths: Sequence[Path]) -> bool:
    """Tells whether an existing file is one that reading these paths would open."""
    search = Search(paths, READERS, None)
    found = search.found[search.preferred] if search.found else ()
    return any(map(file.samefile, [*paths, *found, *search.closed_archives]))
