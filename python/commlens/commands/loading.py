"""How the commands that analyse a run load it."""

from __future__ import annotations

import ctypes
import platform
from pathlib import Path
from typing import TYPE_CHECKING

import commlens

if TYPE_CHECKING:
    from commlens.run import Run

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """glibc would give a file's or window's arrays back to the kernel, and fault them in anew."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (_TRIM_THRESHOLD, 2**28), (_TOP_PAD, 2**26), (_MMAP_THRESHOLD, 2**25):
            ctypes.CDLL(None).mallopt(*setting)


def load(
    *paths: Path, attempt: int | None, scheduler: str | None, window: int | None = None
) -> Run:
    keep_freed_memory()
    return commlens.load(*paths, attempt=attempt, lazy=True, scheduler=scheduler, window=window)
