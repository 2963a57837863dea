import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from commlens.errors import InputError, warn
from commlens.views.text import printable
from commlens.wording import plural


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="DIR", envvar="COMMLENS_DIR", help="Where the records go."
        ),
    ] = Path("commlens-records"),
    nccl_plugin: Annotated[
        bool,
        typer.Option(
            "--nccl-plugin", help="Add NCCL's kernel times, graph replays and direct calls."
        ),
    ] = False,
    nccl_proxy: Annotated[
        bool,
        typer.Option("--nccl-proxy", help="The same, and network progress per channel and peer."),
    ] = False,
) -> None:
    """Record every Python process that a command starts."""
    from commlens.capture import launch

    earlier = _records_in(output)
    try:
        status = launch.run(
            command, output, "proxy" if nccl_proxy else "1" if nccl_plugin else None
        )
    except OSError as error:
        raise InputError(f"can't run {command[0]}: {error.strerror}") from error
    if made := _records_in(output) - earlier:
        hint = f"commlens report {shlex.quote(str(output))}"
        print(
            printable(f"commlens: made {plural(len(made), 'record')}; see {hint}"), file=sys.stderr
        )
    elif status == 0:
        warn(printable(f"no operation was recorded in {output}"))
    launch.exit_like(status)


def _records_in(directory: Path) -> set[str]:
    try:
        return {name for name in os.listdir(directory) if name.endswith(".commlens")}
    except OSError:
        return set()
