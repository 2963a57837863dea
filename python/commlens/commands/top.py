import contextlib
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from commlens.commands.options import StuckAfter, seconds_option
from commlens.errors import InputError

_EVENTS = 100_000  # that a screen is worked out from


def top(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where the job records.")],
    stuck_after: StuckAfter = 10,
    interval: Annotated[float, seconds_option("The time between screens.")] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print one screen, and end.")] = False,
) -> None:
    """Watch a running job, until it ends or Ctrl-C."""
    from rich.console import Console
    from rich.text import Text

    from commlens.monitor.status import status_of
    from commlens.readers import progress
    from commlens.readers.liveness import Watcher
    from commlens.readers.sources import read_tables
    from commlens.tables.job import Life
    from commlens.views.live import screen_text
    from commlens.views.text import printable

    console, watcher = Console(), Watcher()
    progress.enabled = False

    def look() -> tuple[str, bool]:
        """A screen, and whether the job goes on."""
        status = status_of(read_tables([directory], None, _EVENTS, watcher), stuck_after)
        size = console.size if console.is_terminal else (sys.maxsize, sys.maxsize)
        lives = {rank.life for rank in status.ranks}
        return screen_text(status, *size), bool(lives & {Life.RUNNING, Life.STOPPED})

    if once or not console.is_terminal or not directory.is_dir():
        print(look()[0])
        return
    text, running = "", True
    with contextlib.suppress(KeyboardInterrupt), console.screen() as screen:
        while running:
            began_s = time.monotonic()
            try:
                text, running = look()
            except InputError as error:
                text = printable(f"Waiting for the job: {error}")
            screen.update(Text(text))
            # Never more than half a core, since the job may be on this host.
            spent_s = time.monotonic() - began_s
            time.sleep(running * max(interval - spent_s, spent_s))
    print(text)
