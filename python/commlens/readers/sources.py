"""From the paths that a user gives to the tables of one attempt. Content tells the format."""

import contextlib
import dataclasses
import enum
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from commlens.errors import InputError, nothing_usable
from commlens.readers.files import Tick, chunks_of, naming, refuse_utf16
from commlens.readers.progress import showing_progress
from commlens.record import layout
from commlens.tables.job import Tables
from commlens.wording import plural
from commlens.workers import Workers

MAX_DEPTH, MAX_FILES = 8, 200_000
_SNIFFED_BYTES = 2**16
_TRACE_KEYS = re.compile(rb'"(traceEvents|schemaVersion|distributedInfo|deviceProperties)"\s*:')
_DUMP_KEYS = re.compile(rb"pg_config|pg_status|collective_seq_id|profiling_name")
_EXPORT_KEYS = re.compile(rb'\{[^\n]*?"group_id"\s*:')
_LOG_NAME = re.compile(r"\.(log|out|err|txt|std(out|err)|[oe]\d+)(\.\d+)?(\.gz)?$|^std(out|err)")
_CLAIMS = (".json", ".gz")


class Format(enum.Enum):
    """In the order in which they are preferred."""

    RECORD = "commlens record"
    TRACE = "profiler trace"
    DUMP = "Flight Recorder dump"
    EXPORT = "export"
    LOG = "log"


def read_tables(
    paths: Iterable[str | os.PathLike[str]],
    attempt: int | None = None,
    budget: int | None = None,
    workers: Workers | None = None,
) -> Tables:
    """With a `budget` of events, records give only their newest.

    With `workers`, they read the records and traces, and events stay in the records if they can.
    """
    kind, files, warnings = find_files(paths)
    with showing_progress("Reading", lambda: _bytes_of(files)) as tick:
        if kind is Format.RECORD:
            from commlens.readers.records import read_records

            tables = read_records(files, warnings, attempt, budget, tick, workers)
        elif kind is Format.TRACE:
            from commlens.readers.traces import read_traces

            tables = read_traces(files, warnings, attempt, tick, workers)
        else:
            tables = _reader_of(kind)(files, warnings, attempt, tick)
    # A file's name need not be UTF-8.
    texts = (each.encode(errors="backslashreplace").decode() for each in tables.warnings)
    return dataclasses.replace(tables, warnings=tuple(texts))


def _reader_of(kind: Format) -> Callable[[Sequence[Path], list[str], int | None, Tick], Tables]:
    from commlens.readers import dumps, exports, logs

    return {
        Format.DUMP: dumps.read_dumps,
        Format.EXPORT: exports.read_exports,
        Format.LOG: logs.read_logs,
    }[kind]


def _bytes_of(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files if path.exists())


def find_files(paths: Iterable[str | os.PathLike[str]]) -> tuple[Format, list[Path], list[str]]:
    """The files of one format, and warnings about the others."""
    found: dict[Format, dict[Path, None]] = {kind: {} for kind in Format}
    warnings: list[str] = []
    paths = list(map(Path, paths))
    for path in map(Path, paths):
        try:
            for file, kind in _files_at(path, warnings):
                found[kind][file] = None
        except OSError as error:
            raise InputError(f"{path} can't be read: {error.strerror}") from error
    kinds = [kind for kind in Format if found[kind]]
    if not kinds:
        raise nothing_usable(warnings)
    for other in kinds[1:]:
        # A job's logs, and exports of it, often lie beside what it recorded.
        if other in (Format.EXPORT, Format.LOG) and found[other].keys().isdisjoint(paths):
            continue
        warnings.append(
            f"{plural(len(found[other]), other.value)} left out, such as "
            f"{next(iter(found[other]))}: name those files to read them instead"
        )
    return kinds[0], list(found[kinds[0]]), warnings


def _files_at(path: Path, warnings: list[str]) -> list[tuple[Path, Format]]:
    if path.is_file():
        return list(_recognised([path], warnings, named=True))
    if not path.is_dir():
        cause = "is not a file or directory" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}")
    known = len(warnings)
    levels = _levels(path)
    files = list(_recognised(next(levels), warnings))
    # A job records straight into its directory. What is below that is something else.
    if all(kind is not Format.RECORD for _, kind in files):
        files += [each for level in levels for each in _recognised(level, warnings)]
    if not files and len(warnings) == known:
        raise InputError(
            f"{path} holds no commlens record, profiler trace or Flight Recorder dump "
            "(a rank makes its record in init_process_group)"
        )
    return files


def _levels(top: Path) -> Iterator[list[Path]]:
    """A hidden file is one that is being made, or an archiver's metadata."""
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
    paths: Sequence[Path], warnings: list[str], *, named: bool = False
) -> Iterator[tuple[Path, Format]]:
    """A stray file is passed over in silence, unless it was named or can't be looked into."""
    for path in paths:
        try:
            with naming(path):
                if kind := _format_of(path, named=named):
                    yield path, kind
                elif named:
                    raise InputError("it is a timeline for Perfetto, which can't be read back")
        except InputError as error:
            if named or path.suffix in _CLAIMS:
                warnings.append(str(error))


def _format_of(path: Path, *, named: bool) -> Format | None:
    if layout.SUFFIX in path.suffixes:
        return Format.RECORD  # whose reader says what is wrong with it
    with contextlib.closing(chunks_of(path, size=_SNIFFED_BYTES)) as chunks:
        start = next(chunks, b"")
    if not start:
        raise InputError("it is empty")
    if b"COMMLENS" in start[:16]:
        return Format.RECORD
    refuse_utf16(start)
    if start.startswith(b"PAR1"):
        return Format.EXPORT
    if named and start.startswith(b"rank,op,"):
        raise InputError("a CSV export can't be read back; export as Parquet or JSON Lines")
    text = start.lstrip()
    if text.startswith(b'{"writtenBy":"commlens"'):  # an export, perhaps beside what it is of
        return None
    if _EXPORT_KEYS.match(text) and text[1:].lstrip().startswith((b'"rank"', b'"algorithm"')):
        return Format.EXPORT
    if text.startswith(b"{") and _TRACE_KEYS.search(text):
        return Format.TRACE
    if re.match(rb"\[\s*\{", text) and b'"ph"' in text:
        return Format.TRACE
    if text.startswith((b"{", b"\x80")) and _DUMP_KEYS.search(text):
        return Format.DUMP
    return Format.LOG if named or _LOG_NAME.search(path.name) else None
