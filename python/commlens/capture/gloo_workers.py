"""Lets Gloo's worker threads finish with their ops before the interpreter ends.

A worker wakes the caller first, and drops the op's tensors afterwards, which takes the GIL. If the
interpreter is ending by then, the process aborts. That race is torch's, but our callback runs in
the same gap and our exit takes longer, so it would be lost more often with commlens.
"""

import contextlib
import time
from pathlib import Path

_PATIENCE_S = 1.0


def wait_until_idle() -> None:
    deadline_s = time.monotonic() + _PATIENCE_S
    while _any_runnable() and time.monotonic() < deadline_s:
        time.sleep(0.001)


def _any_runnable() -> bool:
    """Reading a file releases the GIL, so a worker that was waiting for it counts too."""
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # the thread has ended
            if b"(pt_gloo_runloop) R" in (task / "stat").read_bytes():
                return True
    return False
