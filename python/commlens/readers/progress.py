"""A progress bar for loads that turn out to be long."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from commlens.readers.files import Tick

_QUIET_S = 1.5

enabled = False
"""Only commands set it, so that a program that calls `commlens.load` prints nothing."""


@contextlib.contextmanager
def showing_progress(files: Sequence[Path]) -> Iterator[Tick]:
    due_s = time.monotonic() + _QUIET_S
    done_bytes, bar = 0, None

    def tick(more_bytes: int) -> None:
        nonlocal done_bytes, bar
        done_bytes += more_bytes
        if bar is None and enabled and time.monotonic() > due_s and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            bar.add_task(
                "Reading", total=sum(path.stat().st_size for path in files if path.exists())
            )
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done_bytes)

    with contextlib.ExitStack() as stack:
        yield tick
