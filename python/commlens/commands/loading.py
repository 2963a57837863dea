"""How the commands that analyse a run load it."""

from __future__ import annotations

import atexit
import gc
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from commlens.run import Run

# New objects after which Python looks for cycles. At its default of 700, looking takes a tenth of a
# short command's time, and a quarter of reading many calls.
_OBJECTS_PER_COLLECTION = 100_000


def load(
    *paths: Path,
    attempt: int | None,
    scheduler: str | None = None,
    window: int | None = None,
    newest: int | None = None,
    world: str | None = None,
) -> Run:
    """A command calls it before it imports its views, so that those imports are quicker too."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)  # the end of the process frees everything anyway
    # The analysis multiplies no matrices, and each of OpenBLAS's threads spins as it starts.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Polars' allocator keeps freed pages for a second or so, in which NumPy can't have them. That
    # would add up to 40 MiB to the peak of a large run, which comes as a directory. A log, which
    # Polars streams by itself, takes twice as long without them.
    if any(map(os.path.isdir, paths)):
        inherited = os.environ.get("_RJEM_MALLOC_CONF")  # any parent that imported Polars set it
        os.environ["_RJEM_MALLOC_CONF"] = ",".join(
            filter(None, [inherited, "dirty_decay_ms:0,muzzy_decay_ms:0"])
        )
    from commlens.run import open_run

    return open_run(
        paths,
        attempt,
        scheduler,
        window,
        lazy=True,
        newest=newest,
        in_own_command=True,
        world=world,
    )
