"""Finds the files at the paths that a user gives, and hands them to the reader of their format."""

import contextlib
import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from commlens.errors import InputError, nothing_usable
from commlens.readers.dumps import DumpReader
from commlens.readers.exports import ExportReader
from commlens.readers.files import naming
from commlens.readers.logs import LogReader
from commlens.readers.progress import showing_progress
from commlens.readers.protocol import Candidate, Reader, Request, WriteOnlyError
from commlens.readers.records import RecordReader
from commlens.readers.traces import TraceReader
from commlens.tables.job import Tables
from commlens.wording import plural
from commlens.workers import Workers

READERS: tuple[Reader, ...] = (
    RecordReader(),
    ExportReader(),
    TraceReader(),
    DumpReader(),
    LogReader(),  # it takes any file that was named, so it comes last
)
"""A file goes to the first reader that recognises it.

Where files of several formats are found, the first format is read that is not a by-product.
"""

# A home directory that was given by mistake is refused in seconds, and not searched for hours.
MAX_DEPTH, MAX_FILES = 8, 200_000
# Such a file was probably meant as input, so the user is told if it can't be looked into.
_INPUT_SUFFIXES = (".json", ".gz")


def read_tables(
    paths: Iterable[str | os.PathLike[str]],
    attempt: int | None = None,
    budget: int | None = None,
    workers: Workers | None = None,
    world: str | None = None,
) -> Tables:
    """Reads one attempt of a job, in whatever format. `Request` explains the arguments."""
    reader, files, warnings = find_files(paths)
    with showing_progress("Reading", lambda: _bytes_of(files)) as tick:
        tables = reader.read(files, Request(attempt, budget, workers, warnings, tick, world))
    if world not in (None, tables.world):
        raise InputError(f"there is no world {world}: the job has only one, which needs no name")
    # A file's name need not be UTF-8.
    texts = (each.encode(errors="backslashreplace").decode() for each in tables.warnings)
    return dataclasses.replace(tables, warnings=tuple(texts))


def _bytes_of(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files if path.exists())


def find_files(paths: Iterable[str | os.PathLike[str]]) -> tuple[Reader, list[Path], list[str]]:
    """Returns the preferred reader, its files, and warnings about the files that are left out."""
    found: dict[Reader, dict[Path, None]] = defaultdict(dict)
    warnings: list[str] = []
    given = list(map(Path, paths))
    for path in given:
        try:
            for file, reader in _files_at(path, warnings):
                found[reader][file] = None
        except OSError as error:
            raise InputError(f"{path} can't be read: {error.strerror}") from error
    if not found:
        raise nothing_usable(warnings)
    chosen, *others = sorted(found, key=lambda each: (each.is_by_product, READERS.index(each)))
    for other in others:
        if other.is_by_product and found[other].keys().isdisjoint(given):
            continue
        warnings.append(
            f"{plural(len(found[other]), other.name)} left out, such as "
            f"{next(iter(found[other]))}: name those files to read them instead"
        )
    return chosen, list(found[chosen]), warnings


def find_records(directory: Path) -> tuple[list[Path], list[str]]:
    """Finds only records, which alone can be followed while their job runs, and the warnings."""
    reader, paths, warnings = find_files([directory])
    return paths if isinstance(reader, RecordReader) else [], warnings


def _files_at(path: Path, warnings: list[str]) -> list[tuple[Path, Reader]]:
    if path.is_file():
        return list(_recognised([path], warnings, is_named=True))
    if not path.is_dir():
        cause = "is not a file or directory" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}")
    known = len(warnings)
    levels = _levels(path)
    files = list(_recognised(next(levels), warnings))
    if not any(reader.owns_directory for _, reader in files):
        files += [each for level in levels for each in _recognised(level, warnings)]
    if not files and len(warnings) == known:
        *names, last = (reader.name for reader in READERS if not reader.is_by_product)
        raise InputError(
            f"{path} holds no {', '.join(names)} or {last} "
            "(a rank makes its record in init_process_group)"
        )
    return files


def _levels(top: Path) -> Iterator[list[Path]]:
    """Yields the files at each depth, but no hidden one: that is half made, or an archiver's."""
    directories, seen, count = [top], {top.resolve()}, 0
    for _ in range(MAX_DEPTH):
        entries = sorted(top.iterdir()) if directories == [top] else list(_entries(directories))
        entries = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
        if (count := count + len(entries)) > MAX_FILES:
            raise InputError(f"{top} holds more than the limit of {MAX_FILES:,} files")
        yield [entry for entry in entries if entry.is_file()]
        below = {entry.resolve(): entry for entry in entries if entry.is_dir()}
        directories = [entry for real, entry in below.items() if real not in seen]
        seen.update(below)


def _entries(directories: Sequence[Path]) -> Iterator[Path]:
    for directory in directories:
        with contextlib.suppress(PermissionError):  # lost+found, say
            yield from sorted(directory.iterdir())


def _recognised(
    paths: Sequence[Path], warnings: list[str], *, is_named: bool = False
) -> Iterator[tuple[Path, Reader]]:
    """A stray file is passed over in silence, unless it was named or can't be looked into."""
    for path in paths:
        try:
            with naming(path):
                reader = _reader_of(Candidate(path, is_named))
        except InputError as error:
            if is_named or path.suffix in _INPUT_SUFFIXES:
                warnings.append(str(error))
        else:
            if reader:
                yield path, reader


def _reader_of(file: Candidate) -> Reader | None:
    try:
        return next((reader for reader in READERS if reader.recognise(file)), None)
    except WriteOnlyError:
        if file.is_named:
            raise
        return None
