"""Refuses a workload that would not fit."""

import contextlib
from pathlib import Path

from commlens.errors import InputError
from commlens.wording import plural, size_text

PROCESS_BYTES = 100 * 2**20  # what a forked rank needs beside its tensors
_SCRATCH = 2  # backends copy what they are given


def require_host_memory(tensor_bytes: int, ranks: int) -> None:
    """`tensor_bytes` is what each of this host's `ranks` holds at most."""
    needed, free = ranks * (_SCRATCH * tensor_bytes + PROCESS_BYTES), _free_bytes()
    if needed > free:
        raise InputError(
            f"that needs about {size_text(needed)} of memory for {plural(ranks, 'rank')}, and this "
            f"host has {size_text(free)} free"
        )


def _free_bytes() -> int:
    free = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    with contextlib.suppress(OSError, ValueError):  # the limit may be "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free
