"""`commlens report`, which says why a job is slow, and how its ops performed."""

import enum
import json
from pathlib import Path
from typing import Annotated

import typer

from commlens.commands.loading import load
from commlens.commands.options import (
    AsJson,
    AttemptNumber,
    Paths,
    Scheduler,
    WorldName,
    range_option,
)
from commlens.commands.output import writing


class Key(str, enum.Enum):
    """What `--by` can group the table of ops by."""

    OP = "op"
    GROUP = "group"
    SITE = "site"
    REGION = "region"
    STEP = "step"
    USER_SITE = "user_site"
    PURPOSE = "purpose"
    MODULE = "module"
    HOST = "host"
    RANK = "rank"


def report(
    paths: Paths,
    as_json: AsJson = False,
    attempt: AttemptNumber = None,
    world: WorldName = None,
    by: Annotated[
        Key, typer.Option(metavar="KEY", help=f"Group the table of ops by one of {', '.join(Key)}.")
    ] = Key.OP,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page, with charts.")
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Compare with `commlens bench --json`, or nccl-tests."),
    ] = None,
    scheduler: Scheduler = None,
    window: Annotated[
        int | None, typer.Option(metavar="EVENTS", help="How many events to analyse at a time.")
    ] = None,
    steps: Annotated[range | None, range_option("Only these steps of the run.")] = None,
    last: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Only the last N steps.")
    ] = None,
    what_if: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CHANGE",
            help="Replay the job with bandwidth=2, bandwidth:GROUP=2, compute=2 or "
            "microbatches=16. It may be repeated.",
        ),
    ] = None,
) -> None:
    """Show where a step's time goes, the bottlenecks, and each op's time and bandwidth."""
    run = load(*paths, attempt=attempt, scheduler=scheduler, window=window, world=world)
    from commlens.views.terminal import report_text

    if html is None:
        result = run.report(by.value, baseline, steps=steps, last=last, what_if=what_if or ())
    else:
        result, page = run.page(by.value, baseline, steps=steps, last=last, what_if=what_if or ())
        with writing(html, paths) as file:
            file.write(page.encode())
        if html == Path("-"):
            return
    print(json.dumps(result.to_dict(), allow_nan=False) if as_json else report_text(result))
