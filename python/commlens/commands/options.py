"""Arguments that several commands take."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer


def _positive(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise typer.BadParameter(f"{seconds:g} is not a positive number of seconds")
    return seconds


def seconds_option(help_text: str) -> Any:
    return typer.Option(metavar="SECONDS", callback=_positive, help=help_text)


Paths = Annotated[
    list[Path],
    typer.Argument(
        metavar="PATH...", readable=False, help="Records, traces or dumps, or their directories."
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
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
StuckAfter = Annotated[float, seconds_option("When an op of a running job counts as stuck.")]
Nproc = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, max=1024, help="Start this many ranks on this machine."),
]
Backend = Annotated[str | None, typer.Option(metavar="NAME", help="gloo, nccl or mpi.")]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Read and analyse on this Dask cluster.")
]
