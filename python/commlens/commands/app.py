"""The `commlens` command."""

import os
import signal
import sys
from collections.abc import Callable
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
from commlens.commands.help_page import Command
from commlens.errors import InputError
from commlens.readers import progress
from commlens.views.text import printable

_HELP_COLUMNS = 100  # or fewer, in a narrower terminal

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": _HELP_COLUMNS},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _add(command: Callable[..., None], **settings: bool) -> None:
    # Given as the short help, its sentence is wrapped in the list of commands, and not cut off.
    summary = (command.__doc__ or "").partition("\n")[0]
    app.command(cls=Command, short_help=summary, context_settings=settings)(command)


_add(run.run, allow_interspersed_args=False)
_add(report.report)
_add(check.check)
_add(top.top)
_add(watch.watch)
_add(diff.diff)
_add(export.export)
_add(bench.bench)
_add(replay.replay)
_add(doctor.doctor)
_add(build.build)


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
