"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Paths = Annotated[
    list[Path],
    typer.Argument(metavar="PATH...", readable=False, help="Directories of records, or records."),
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
