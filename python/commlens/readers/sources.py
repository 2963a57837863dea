"""From the paths that a user gives to the tables of one attempt."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from commlens.errors import InputError
from commlens.readers import record_file
from commlens.readers.liveness import Watcher
from commlens.readers.records import read_records
from commlens.record import layout
from commlens.tables import Tables


def read_tables(
    paths: Iterable[str | os.PathLike[str]],
    attempt: int | None = None,
    budget: int | None = None,
    watcher: Watcher | None = None,
) -> Tables:
    files = list(_candidates([Path(path) for path in paths]))
    return read_records(files, attempt, budget, watcher or Watcher())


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
