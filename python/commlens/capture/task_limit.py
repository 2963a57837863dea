"""Keeps our threads and processes from using up a limit that the job needs all of."""

import contextlib
import os
import resource
from pathlib import Path

# Nobody knows how many the job has yet to start. This is enough for a rank's backend, an OpenMP
# pool and a loader's workers, and is far below the usual limits, which begin at 4,096.
_LEFT_FOR_THE_JOB = 256


def shortage() -> str | None:
    """Names the limit that leaves no room for us, if there is one."""
    for name, room in (("`ulimit -u`", _user_room()), ("the container's pids.max", _cgroup_room())):
        if room is not None and room < _LEFT_FOR_THE_JOB:
            return f"{name} allows only {max(room, 0)} more threads, and the job may need them"
    return None


def _user_room() -> int | None:
    limit, user = resource.getrlimit(resource.RLIMIT_NPROC)[0], os.getuid()
    if limit == resource.RLIM_INFINITY:
        return None
    with contextlib.suppress(OSError):
        on_host = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
        if limit - on_host >= _LEFT_FOR_THE_JOB:  # so the user's own need not be counted
            return limit - on_host
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            status = (process / "task").stat()
            limit -= (status.st_nlink - 2) * (status.st_uid == user)
    return limit


def _cgroup_room() -> int | None:
    with contextlib.suppress(OSError, ValueError):  # without a limit, the file says "max"
        most, current = (
            int(Path(f"/sys/fs/cgroup/pids.{name}").read_text()) for name in ("max", "current")
        )
        return most - current
    return None
