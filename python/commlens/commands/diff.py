"""`commlens diff`, which compares two runs."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from commlens.commands.loading import load
from commlens.commands.options import AsJson, Scheduler
from commlens.errors import InputError


def diff(
    before: Annotated[Path, typer.Argument(metavar="A", readable=False, help="The earlier run.")],
    after: Annotated[Path, typer.Argument(metavar="B", readable=False, help="The later run.")],
    threshold: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", help="Exit with 1 if B is slower by more than this."),
    ] = None,
    as_json: AsJson = False,
    attempt_a: Annotated[int | None, typer.Option(metavar="N", help="Which attempt of A.")] = None,
    attempt_b: Annotated[int | None, typer.Option(metavar="N", help="Which attempt of B.")] = None,
    scheduler: Scheduler = None,
) -> None:
    """Show what changed between two runs."""
    if threshold is not None and not math.isfinite(threshold):
        raise InputError(f"--threshold {threshold} is not a percentage")
    runs = [
        load(path, attempt=attempt, scheduler=scheduler)
        for path, attempt in ((before, attempt_a), (after, attempt_b))
    ]
    from commlens.views.changes import diff_text

    result = runs[0].diff(runs[1], threshold)
    print(json.dumps(result.to_dict()) if as_json else diff_text(result))
    raise typer.Exit(int(result.regressed))
