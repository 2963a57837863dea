import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from commlens.commands.options import AttemptNumber, Paths
from commlens.errors import InputError, warn
from commlens.views.text import printable


class Format(str, enum.Enum):
    JSONL = "jsonl"


def export(
    paths: Paths,
    file_format: Annotated[Format, typer.Option("--format", help="What to write.")] = Format.JSONL,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="Where to; - is standard output."),
    ] = Path("-"),
    attempt: AttemptNumber = None,
) -> None:
    """Write every event, with all its fields."""
    from commlens.readers.record_file import has_magic
    from commlens.readers.sources import read_tables
    from commlens.views.jsonl import write_jsonl

    write = {Format.JSONL: write_jsonl}[file_format]
    tables = read_tables(paths, attempt)
    for warning in tables.warnings:
        warn(printable(warning))
    if tables.dropped:
        warn(f"the records no longer hold their oldest {tables.dropped:,} events")
    try:
        if output == Path("-"):
            write(tables, sys.stdout.buffer)
        elif output.is_file() and has_magic(output):
            raise InputError(f"{output} is a record, and won't be overwritten")
        else:
            with output.open("wb") as file:
                write(tables, file)
    except OSError as error:
        raise InputError(f"{output} can't be written: {error.strerror}") from error
