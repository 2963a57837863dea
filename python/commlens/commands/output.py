"""Where commands write files."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from commlens.errors import InputError


@contextlib.contextmanager
def writing(output: Path, inputs: Sequence[Path]) -> Iterator[BinaryIO]:
    """Opens an output file, or standard output for -. It never overwrites what commlens reads."""
    from commlens.readers.records.file import has_magic
    from commlens.readers.sources import is_input

    try:
        if output == Path("-"):
            yield sys.stdout.buffer
            return
        if output.is_file() and has_magic(output):
            raise InputError(f"{output} is a record, and won't be overwritten")
        if output.is_file() and is_input(output, inputs):
            raise InputError(f"{output} is part of the input, and won't be overwritten")
        with output.open("wb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{output} can't be written: {error.strerror or error}") from error
