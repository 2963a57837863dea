"""Lets Gloo's worker threads finish with their ops before the interpreter ends.

A worker wakes the caller first, and drops the op's tensors afterwards, which takes the GIL. If the
interpreter is ending by then, the process aborts. That race is torch's, but our callback runs in
the same gap and our exit takes longer, so it would be lost more often with commlens.
"""

import contextlib
import re
import time
from pathlib import Path

_PATIENCE_S = 1.0
# It is runnable, or waits for the disk, as for a page of a library that it has not yet used.
_BUSY = re.compile(rb"\(pt_gloo_runloop\) [RD]")


def wait_until_idle() -> None:
    deadline_s = time.monotonic() + _PATIENCE_S
    # One worker may hand the GIL to another that a pass has already found asleep, so it takes two.
    while (_any_busy() or _any_busy()) and time.monotonic() < deadline_s:
        time.sleep(0.001)


def _any_busy() -> bool:
    """Reading a file releases the GIL, so a worker that was waiting for it counts too."""
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # the thread has ended
            if _BUSY.search((task / "stat").read_bytes()):
                return True
    return False
