"""A progress bar for work that turns out to be long."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

Tick = Callable[[int], None]
"""A callback for the progress bar, which takes how many more bytes were read from disk."""

_QUIET_S = 1.0  # work that ends sooner would only make a bar flicker

enabled = False
"""Only commands set it, so that a program that calls `commlens.load` prints nothing."""


@contextlib.contextmanager
def showing_progress(label: str, total: Callable[[], int] | None = None) -> Iterator[Tick]:
    """Without a `total` it shows only that the work goes on, and for how long."""
    global enabled
    if not enabled or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    bar = Progress(
        *Progress.get_default_columns()[:3],
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(label, total=None)

    def show() -> None:
        bar.update(task, total=total() if total else None)
        bar.start()

    timer = threading.Timer(_QUIET_S, show)
    timer.start()
    enabled = False  # work within this work has no bar of its own
    try:
        yield lambda more: bar.advance(task, more)
    finally:
        enabled = True
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
