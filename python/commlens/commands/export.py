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
    CSV = "csv"
    PARQUET = "parquet"
    PERFETTO = "perfetto"


def export(
    paths: Paths,
    file_format: Annotated[Format, typer.Option("--format", help="What to write.")] = Format.JSONL,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="Where to; - is standard output."),
    ] = Path("-"),
    attempt: AttemptNumber = None,
) -> None:
    """Write every event: with all its fields, or as a timeline for Perfetto."""
    from commlens.analysis.timeline.clocks import describe_clocks
    from commlens.analysis.windows.event_table import event_table, in_one_window
    from commlens.commands.output import writing
    from commlens.readers.sources import read_tables
    from commlens.views import exports
    from commlens.views.perfetto import write_perfetto

    if file_format is Format.PARQUET and output == Path("-") and sys.stdout.isatty():
        raise InputError("Parquet is not for a terminal: name a file with -o")
    tables = read_tables(paths, attempt)
    tables.require_events()
    for warning in tables.warnings:
        warn(printable(warning))
    if tables.dropped:
        warn(f"the records no longer hold their oldest {tables.dropped:,} events")
    with writing(output, paths) as file:
        if file_format is Format.PERFETTO:
            analysis = in_one_window(tables)
            timeline = analysis.timeline()
            clocks = describe_clocks(analysis.arrays, timeline.clocks.readings())
            write_perfetto(event_table(analysis, timeline), clocks, file)
        else:
            getattr(exports, f"write_{file_format.value}")(tables, file)
