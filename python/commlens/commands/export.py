"""`commlens export`, which writes a run's events to a file."""

import contextlib
import dataclasses
import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from commlens.commands.options import AttemptNumber, Paths, WorldName
from commlens.errors import InputError, warn
from commlens.views.text import printable


class Format(str, enum.Enum):
    """What `--format` can write."""

    JSONL = "jsonl"
    CSV = "csv"
    PARQUET = "parquet"
    PERFETTO = "perfetto"


def export(
    paths: Paths,
    file_format: Annotated[
        Format, typer.Option("--format", metavar="FORMAT", help=f"One of {', '.join(Format)}.")
    ] = Format.JSONL,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The file to write; - is standard output."
        ),
    ] = Path("-"),
    attempt: AttemptNumber = None,
    world: WorldName = None,
) -> None:
    """Write every event: with all its fields, or as a timeline for Perfetto."""
    from commlens.analysis.event_table import EventTables
    from commlens.analysis.job.event_steps import with_report_steps
    from commlens.commands.output import writing
    from commlens.readers.progress import showing_progress
    from commlens.readers.sources import read_tables
    from commlens.views import exports
    from commlens.views.perfetto import write_perfetto
    from commlens.workers import InTurn

    if file_format is Format.PARQUET and output == Path("-") and sys.stdout.isatty():
        raise InputError("Parquet is not for a terminal: name a file with -o")
    # On this thread, the memory that reading frees is there for the writing.
    tables = read_tables(paths, attempt, workers=InTurn(), world=world)
    tables.require_events()
    for warning in tables.warnings:
        warn(printable(warning))
    if tables.dropped:
        warn(f"the oldest {tables.dropped:,} events were overwritten, and are not exported")
    if world is None and tables.other_worlds and file_format is Format.PERFETTO:
        warn(printable(f"the timeline is of the world {tables.world}; --world chooses another"))
    on_screen = output == Path("-") and sys.stdout.isatty()
    progress = contextlib.nullcontext() if on_screen else showing_progress("Writing")
    with writing(output, paths) as file, progress:
        if file_format is Format.PERFETTO:
            windows = EventTables(tables)
            write_perfetto(windows, windows.clocks, file)
        else:
            others = tuple(map(with_report_steps, tables.other_worlds if world is None else ()))
            tables = dataclasses.replace(with_report_steps(tables), other_worlds=others)
            getattr(exports, f"write_{file_format.value}")(tables, file)
