"""Arguments that several commands take."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from commlens.backends import BACKENDS


def _positive(context: typer.Context, seconds: float) -> float:
    # While a shell completes a line, options have no values.
    if not context.resilient_parsing and not 0 < seconds < math.inf:
        raise typer.BadParameter(f"{seconds:g} is not a positive number of seconds")
    return seconds


def seconds_option(help_text: str) -> Any:
    return typer.Option(metavar="SECONDS", callback=_positive, help=help_text)


def _range(text: str) -> range:
    found = re.fullmatch(r"(\d{1,12})(?:-(\d{1,12}))?", text.strip())
    if not found or not (numbers := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise typer.BadParameter(f"{text} is not a number, or a range such as 2-5")
    return numbers


def range_option(help_text: str) -> Any:
    return typer.Option(parser=_range, metavar="A-B", help=help_text)


Paths = Annotated[
    list[Path],
    typer.Argument(
        metavar="PATH...",
        readable=False,
        help="Records, traces, dumps, exports or logs, or their directories.",
    ),
]
AttemptNumber = Annotated[
    int | None,
    typer.Option(
        "--attempt",
        metavar="N",
        help="Which run or restart to read, from 1 for the oldest. Default: the newest.",
    ),
]
WorldName = Annotated[
    str | None,
    typer.Option(
        "--world", metavar="NAME", help="Which of a job's worlds. Default: the one that trains."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
StuckAfter = Annotated[
    float, seconds_option("How long an op of a running job must be pending to count as stuck.")
]
OnFindingCommand = Annotated[
    str | None,
    typer.Option(
        "--on-finding",
        metavar="COMMAND",
        help="Run this in a shell for each new finding or slowdown, with its JSON as the input.",
    ),
]
Nproc = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, max=1024, help="Start this many ranks on this machine."),
]
Backend = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        autocompletion=lambda: [each.name for each in BACKENDS],
        help=f"One of {', '.join(each.name for each in BACKENDS)}.",
    ),
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Read and analyse on this Dask cluster.")
]
