"""`commlens doctor`, which tests whether commlens works on this machine."""

import json
import sys
from typing import Annotated

import typer

from commlens.commands.options import AsJson


def doctor(
    backend: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Test only this backend, and fail if it is missing."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """See whether commlens works on this machine. Exits with 1 if it doesn't."""
    from commlens.tables.checkup import Trial
    from commlens.views.checkup import checkup_text
    from commlens.workloads.doctor import examine

    def tell(trial: Trial) -> None:
        if sys.stderr.isatty():
            print(f"{trial.backend or 'commlens'} {trial.name}: {trial.status}", file=sys.stderr)

    checkup = examine(backend, tell)
    print(json.dumps(checkup.to_dict()) if as_json else checkup_text(checkup))
    raise typer.Exit(int(not checkup.passed))
