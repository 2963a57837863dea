import gc
import json
from typing import Annotated

import typer

from commlens.commands.loading import keep_freed_memory
from commlens.commands.options import AsJson, AttemptNumber, Paths, StuckAfter


def check(
    paths: Paths,
    stuck_after: StuckAfter = 10,
    as_json: AsJson = False,
    attempt: AttemptNumber = None,
    newest: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Compare only about this many events, the newest."),
    ] = None,
    stacks: Annotated[bool, typer.Option("--stacks", help="Show where every rank is.")] = False,
) -> None:
    """Say why a job hung or went wrong. Exits with 1 if there is a finding."""
    from commlens.analysis.diagnosis.check import check_job
    from commlens.readers.sources import read_tables
    from commlens.views.diagnosis import check_text

    keep_freed_memory()
    gc.disable()  # what is read is needed to the end
    result = check_job(read_tables(paths, attempt, newest), stuck_after, stacks=stacks)
    print(
        json.dumps(result.to_dict(), allow_nan=False)
        if as_json
        else check_text(result, whole_stacks=stacks)
    )
    raise typer.Exit(int(bool(result.findings)))
