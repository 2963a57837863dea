"""What the reader of a format must offer: it recognises its files, and reads them into tables."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from commlens.errors import InputError
from commlens.readers.files import chunks_of, plain_name
from commlens.readers.progress import Tick
from commlens.tables.job import Tables
from commlens.workers import Workers

# Enough to reach a telling key behind a long first value, and little enough to read of every file.
_SNIFFED_BYTES = 2**16


class UnsupportedError(InputError):
    """The file is of a known format that no reader takes. Beside real input it gets no warning."""


@dataclass(frozen=True)
class Candidate:
    """A file whose format is not known yet."""

    path: Path
    is_named: bool  # by the user, and not just found in a directory

    @property
    def name(self) -> str:
        """The file's name, without a suffix such as `.gz`."""
        return plain_name(self.path)

    @cached_property
    def start(self) -> bytes:
        """The first bytes of the content, inflated if the file is compressed."""
        with contextlib.closing(chunks_of(self.path, size=_SNIFFED_BYTES)) as chunks:
            start = next(chunks, b"")
        if not start:
            raise InputError("it is empty")
        return start


@dataclass(frozen=True)
class Request:
    """What the user asked for, and where a reader reports while it works."""

    attempt: int | None  # counted from 1; None for the newest
    budget: int | None  # a reader that can leave out the oldest events keeps about this many
    workers: Workers | None  # may read files in parallel
    warnings: list[str]  # the reader adds its own, and hands all of them on in the tables
    tick: Tick
    world: str | None = None  # None for the main one


class Reader(Protocol):
    """The reader of one format. `commlens.readers.sources.READERS` lists them all.

    Every reader is asked about every file, so it imports its parser only when it comes to read.
    """

    name: str  # of one file, as in "2 profiler traces left out"
    # Such files often lie beside a job's real input. They then give way to it without a warning.
    is_by_product: bool = False
    # A job writes such files straight into its directory, so subdirectories are of other jobs.
    owns_directory: bool = False

    def recognise(self, file: Candidate) -> bool:
        """Tells whether the file is of this format. The reader need not be able to use it."""

    def seeks_in(self, file: Candidate) -> bool:
        """Tells whether the file can't be streamed, so that a compressed one is inflated first."""
        return False

    def read(self, paths: Sequence[Path], request: Request) -> Tables:
        """Reads one attempt of a job. It raises `InputError` if none of the files is usable."""
