"""Lists the files under a directory, within limits."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from commlens.errors import InputError

# A home directory that was given by mistake is refused in seconds, and not searched for hours.
MAX_DEPTH, MAX_FILES = 8, 200_000
_OF_MACOS = ("._", ".DS_Store", "__MACOSX")  # what it adds to a folder or an archive


def levels_of(top: Path) -> Iterator[list[Path]]:
    """Yields the files at each depth, but no hidden one: that is half made, or an archiver's."""
    directories, seen, count = [top], {top.resolve()}, 0
    for _ in range(MAX_DEPTH):
        entries = sorted(top.iterdir()) if directories == [top] else list(_entries(directories))
        entries = [entry for entry in entries if not entry.name.startswith((".", *_OF_MACOS))]
        if (count := count + len(entries)) > MAX_FILES:
            raise InputError(f"{top} holds more than the limit of {MAX_FILES:,} files")
        # A link to a file that is gone counts, so that it can be named.
        yield [entry for entry in entries if entry.is_file() or not entry.exists()]
        below = {entry.resolve(): entry for entry in entries if entry.is_dir()}
        directories = [entry for real, entry in below.items() if real not in seen]
        seen.update(below)


def _entries(directories: Sequence[Path]) -> Iterator[Path]:
    for directory in directories:
        with contextlib.suppress(PermissionError):  # lost+found, say
            yield from sorted(directory.iterdir())


def without_wrapping(top: Path) -> Path:
    """Goes down through folders that hold one thing, to the folder or file that was packed."""
    while top.is_dir():
        entries = [entry for entry in top.iterdir() if not entry.name.startswith(_OF_MACOS)]
        if len(entries) != 1:
            break
        top = entries[0]
    return top
