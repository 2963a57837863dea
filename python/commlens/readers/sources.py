"""From the paths that a user gives to the tables of one attempt."""

import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

import polars as pl

from commlens.errors import InputError
from commlens.readers import record_file
from commlens.readers.attempts import Attempt, may_be_mixed, split_attempts
from commlens.readers.record_file import RecordFile
from commlens.record import layout
from commlens.tables import Tables
from commlens.wording import plural

_LISTED = 5  # attempts, or unusable files, in one message


def read_tables(paths: Iterable[str | os.PathLike[str]], attempt: int | None = None) -> Tables:
    warnings: list[str] = []
    files = []
    for path in _candidates([Path(path) for path in paths]):
        try:
            files.append(record_file.open_record(path))
        except InputError as error:
            warnings.append(str(error))
    if not files:
        raise _nothing_usable(warnings)

    attempts = split_attempts(files)
    number = len(attempts) if attempt is None else attempt
    if not 1 <= number <= len(attempts):
        raise InputError(f"there is no attempt {number}, only {_list_attempts(attempts)}")
    chosen = attempts[number - 1]
    if len(attempts) > 1:
        warnings.append(
            f"This is attempt {number} of {len(attempts)}. Choose another with --attempt N "
            f"(attempt=N in Python): {_list_attempts(attempts)}"
        )
    if may_be_mixed(chosen, attempts):
        warnings.append(
            "Two jobs of the same size and port recorded here at the same time, so their ranks "
            "may be mixed up. Name one job's files instead of the directory"
        )
    return _read([chosen.files[rank] for rank in sorted(chosen.files)], warnings)


def _candidates(paths: Sequence[Path]) -> Iterator[Path]:
    """Every file that was named, and a directory's files that are records or claim to be."""
    for path in paths:
        try:
            if path.is_dir():
                yield from _records_in(path)
            elif path.is_file():
                yield path
            else:
                cause = "is not a file or directory" if path.exists() else "does not exist"
                raise InputError(f"{path} {cause}")
        except OSError as error:
            raise InputError(f"{path} can't be read: {error.strerror}") from error


def _records_in(directory: Path) -> list[Path]:
    records = [
        path
        for path in sorted(directory.iterdir())
        # A hidden file is one that is being made, or an archiver's metadata.
        if not path.name.startswith(".")
        and path.is_file()
        and (layout.SUFFIX in path.suffixes or record_file.has_magic(path))
    ]
    if not records:
        below = next(directory.glob(f"*/*{layout.SUFFIX}"), None)
        hint = f"; {below.parent} does" if below else " (a rank makes its file at its first op)"
        raise InputError(f"{directory} holds no commlens record{hint}")
    return records


def _read(files: Sequence[RecordFile], warnings: list[str]) -> Tables:
    launches, calls, steps, progress, headers, generations = [], [], [], [], [], []
    members: dict[str, tuple[range, ...]] = {}
    dropped = first_call = 0
    for file in files:
        try:
            record = record_file.read_record(file.path)
        except InputError as error:
            warnings.append(str(error))
            continue
        if record.damaged:
            warnings.append(f"{file.path} is damaged: {plural(record.damaged, 'event')} left out")
        launches.append(record_file.launches_of(record, first_call))
        calls.append(record_file.calls_of(record))
        steps.append(record_file.steps_of(record))
        progress.append(record_file.progress_of(record))
        headers.append(record.header)
        generations.append(max((group.generation for group in record.groups), default=0))
        members |= {group.id: group.member_runs for group in record.groups if group.member_runs}
        first_call += len(record.calls)
        dropped += record.dropped
    if not headers:
        raise _nothing_usable(warnings)

    # A rank that came late may have missed whole worlds, and then its group ids name wrong ones.
    for index, header in enumerate(headers):
        if header.late_import and generations[index] != max(generations):
            calls[index] = calls[index].with_columns(seq_aligned=False)
    return Tables(
        launches=pl.concat(launches),
        calls=pl.concat(calls, rechunk=True),
        steps=pl.concat(steps),
        progress=pl.concat(progress),
        processes=tuple(headers),
        members=members,
        dropped=dropped,
        warnings=tuple(warnings),
    )


def _nothing_usable(problems: Sequence[str]) -> InputError:
    more = f"; and {len(problems) - _LISTED} more files" if len(problems) > _LISTED else ""
    return InputError("; ".join(problems[:_LISTED]) + more)


def _list_attempts(attempts: Sequence[Attempt]) -> str:
    entries = [
        f"{number} at {datetime.fromtimestamp(attempt.created_unix_ns / 1e9):%Y-%m-%d %H:%M:%S}"
        for number, attempt in enumerate(attempts, start=1)
    ]
    return ", ".join(entries if len(entries) <= _LISTED else ["...", *entries[-_LISTED:]])
