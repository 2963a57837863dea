"""The communication profiler for torch.distributed. Importing it starts the recording."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from commlens.capture import loader as _loader
from commlens.capture.controls import disable, enable, idle, is_enabled, region, step
from commlens.capture.live import events, save, table
from commlens.capture.profiling.registry import register
from commlens.capture.profiling.session import profile
from commlens.capture.profiling.tool import Tool, Trace
from commlens.capture.step_metrics import metrics
from commlens.errors import InputError

if TYPE_CHECKING:
    from commlens.run import Run

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Tool",
    "Trace",
    "disable",
    "enable",
    "events",
    "idle",
    "is_enabled",
    "load",
    "metrics",
    "profile",
    "region",
    "register",
    "save",
    "step",
    "table",
]


def load(
    path: str | os.PathLike[str],
    *more: str | os.PathLike[str],
    attempt: int | None = None,
    world: str | None = None,
    lazy: bool = False,
    scheduler: str | None = None,
    window: int | None = None,
) -> Run:
    """Reads a job's records, profiler traces or Flight Recorder dumps from directories or files.

    Where they hold several attempts, the newest is taken unless `attempt` (1 is the oldest) says
    otherwise. Of a job with several worlds, the report is about the one that trains, unless `world`
    names another. Raises `InputError` if nothing can be read.

    With `lazy`, the events of a finished job stay in its files, which must then stay too, and those
    of a running job go to temporary copies. With the address of a Dask `scheduler`, its workers
    read and analyse the files. `window` is how many events are analysed at a time.
    """
    # Only now, so that a training process never loads Polars.
    from commlens.run import open_run

    return open_run([path, *more], attempt, scheduler, window, lazy=lazy, world=world)


_loader.start()
