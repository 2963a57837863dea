import json
from typing import Annotated

import typer

import commlens
from commlens.commands.options import AttemptNumber, Paths


def report(
    paths: Paths,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    attempt: AttemptNumber = None,
) -> None:
    """Show what ran, how large it was and how long it took."""
    from commlens.views.terminal import report_text

    result = commlens.load(*paths, attempt=attempt).report()
    print(json.dumps(result.to_dict(), allow_nan=False) if as_json else report_text(result))
