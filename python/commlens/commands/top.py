"""`commlens top`, which shows a running job's ranks on one screen."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from commlens.commands.options import StuckAfter, seconds_option
from commlens.errors import InputError

if TYPE_CHECKING:
    from commlens.monitor.monitor import Monitor, Snapshot

_SHARE_OF_A_CORE = 0.5  # since the job may be on this host
_RESTART_S = 30  # within which a launcher that lives on may have started the job again


def top(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where the job records.")],
    stuck_after: StuckAfter = 10,
    interval: Annotated[float, seconds_option("The time between screens.")] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print one screen, and exit.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object per line.")
    ] = False,
) -> None:
    """Watch a running job, until it ends or Ctrl-C."""
    from rich.console import Console
    from rich.text import Text

    from commlens.monitor.monitor import Monitor
    from commlens.readers import progress
    from commlens.views.live import look_json, screen_text
    from commlens.views.text import printable

    console, monitor = Console(), Monitor(directory, stuck_after, share=_SHARE_OF_A_CORE)
    progress.enabled = False

    def text_of(look: "Snapshot") -> str:
        size = console.size if console.is_terminal else (sys.maxsize, sys.maxsize)
        return look_json(look) if as_json else screen_text(look, *size)

    if once or not (as_json or console.is_terminal):
        print(text_of(monitor.look(thorough=True)))
    elif as_json:
        with contextlib.suppress(KeyboardInterrupt):
            for look in _looks(monitor, interval):
                if not isinstance(look, InputError):
                    print(text_of(look), flush=True)
    else:
        text = ""
        with contextlib.suppress(KeyboardInterrupt), console.screen() as screen:
            for look in _looks(monitor, interval):
                if isinstance(look, InputError):
                    text = printable(f"Waiting for the job: {look}")
                else:
                    text = text_of(look)
                screen.update(Text(text))
        print(text)


def _looks(monitor: "Monitor", interval_s: float) -> Iterator["Snapshot | InputError"]:
    """Until the job has ended for good."""
    alive_s, first = -math.inf, True
    while True:
        try:
            look = monitor.look(thorough=first)
        except InputError as error:
            yield error
        else:
            first = False
            if look.goes_on:
                alive_s = time.monotonic()
            elif time.monotonic() - alive_s > _RESTART_S or not monitor.follower.may_restart:
                yield monitor.look(thorough=True)
                return
            if look.status:
                yield look
        time.sleep(monitor.pause_s(interval_s))
