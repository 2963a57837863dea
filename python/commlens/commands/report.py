import enum
import json
from typing import Annotated

import typer

import commlens
from commlens.commands.options import AsJson, AttemptNumber, Paths


class Key(str, enum.Enum):
    OP = "op"
    GROUP = "group"
    SITE = "site"
    REGION = "region"
    STEP = "step"


def report(
    paths: Paths,
    as_json: AsJson = False,
    attempt: AttemptNumber = None,
    by: Annotated[Key, typer.Option(help="What the table has a row for.")] = Key.OP,
) -> None:
    """Show what ran, how fast, and who made the others wait."""
    from commlens.views.terminal import report_text

    result = commlens.load(*paths, attempt=attempt).report(by.value)
    print(json.dumps(result.to_dict(), allow_nan=False) if as_json else report_text(result))
