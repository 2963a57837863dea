"""Ends a command that we started, with every process under it."""

import contextlib
import time
from collections.abc import Iterable

import psutil

_POLL_S = 0.05  # short enough that our exit doesn't noticeably lag the job's


def end_tree(pid: int, grace_s: float) -> None:
    """Ends a process and its descendants with SIGTERM, and after `grace_s` with SIGKILL.

    Only the command gets SIGTERM, since a launcher passes it on and a second one may abort a
    checkpoint. A process that outlives its parent, as under a shell script, then gets its own.
    """
    deadline_s = time.monotonic() + grace_s
    left: set[psutil.Process] = set()
    with contextlib.suppress(psutil.Error):
        left = {psutil.Process(pid)}
    told: set[psutil.Process] = set()
    while left := _with_descendants(left):
        overdue = time.monotonic() > deadline_s
        pids = {each.pid for each in left}
        for process in left:
            with contextlib.suppress(psutil.Error):
                if overdue:
                    process.kill()
                elif process not in told and process.ppid() not in pids:
                    told.add(process)
                    process.terminate()
        if overdue:
            return
        time.sleep(_POLL_S)


def _with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in sorted(processes, key=lambda each: each.pid):
        with contextlib.suppress(psutil.Error):
            if process not in found and process.is_running():
                found |= {process, *process.children(recursive=True)}
    return set(filter(_is_alive, found))


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
