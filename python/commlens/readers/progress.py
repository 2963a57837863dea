"""A progress bar for work that turns out to be long."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from commlens.readers.files import Tick

_QUIET_S = 1.5

enabled = False
"""Only commands set it, so that a program that calls `commlens.load` prints nothing."""


@contextlib.contextmanager
def showing_progress(label: str, total: Callable[[], int]) -> Iterator[Tick]:
    due_s = time.monotonic() + _QUIET_S
    done, bar = 0, None

    def tick(more: int) -> None:
        nonlocal done, bar
        done += more
        if bar is None and enabled and time.monotonic() > due_s and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            bar.add_task(label, total=total())
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with contextlib.ExitStack() as stack:
        yield tick
