"""The `commlens` command."""

import os
import signal
import sys
from typing import Annotated

import typer

import commlens
from commlens.commands import (
    bench,
    build,
    check,
    diff,
    doctor,
    export,
    replay,
    report,
    run,
    top,
    watch,
)
from commlens.errors import InputError
from commlens.readers import progress
from commlens.views.text import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(report.report)
app.command()(check.check)
app.command()(top.top)
app.command()(watch.watch)
app.command()(diff.diff)
app.command()(export.export)
app.command()(bench.bench)
app.command()(replay.replay)
app.command()(doctor.doctor)
app.command()(build.build)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"commlens {commlens.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """The communication profiler for torch.distributed."""


def _reopen_closed_streams() -> None:
    """Their numbers must not go to our pipes. The command of `run` still finds them closed."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
    _reopen_closed_streams()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    progress.enabled = True
    try:
        app(prog_name="commlens")
    except InputError as error:
        print(f"commlens: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
