"""Finds out whether the process behind a record is still there, without its help."""

import contextlib
import functools
import os
import time
from collections.abc import Iterable
from pathlib import Path

from commlens.errors import InputError
from commlens.readers.records.file import RecordFile, is_local, open_record
from commlens.record.header import Header
from commlens.record.layout import Keeping, State
from commlens.tables.process import ProcessState

PATIENCE_S = 6  # three of a keeper's periods on a shared file system
LONG_GONE_NS = 600 * 10**9  # by the wall clock; such a record is watched less patiently
_POLL_S = 0.05  # short beside the time that a user waits for an answer
# A process counts as stopped if its keeper has gone on for this long without a heartbeat, which is
# many of their periods.
_STOPPED_NS = 2 * 10**9
# /proc counts a process's start in coarse ticks.
_START_SLACK_NS = 10**9


class Watcher:
    """Asks the kernel about a process on this host, and otherwise watches for a heartbeat.

    Watching needs no agreement between clocks. A watcher that is kept remembers what it saw, and
    so doesn't wait for the same dead rank twice.
    """

    def __init__(self) -> None:
        self._beats: dict[str, tuple[int, float]] = {}  # by record: the last, and when it was new
        self._beating: set[str] = set()

    def observe(self, files: Iterable[RecordFile]) -> dict[str, ProcessState]:
        """Returns each state by record id. It takes up to `PATIENCE_S` after a death elsewhere."""
        states: dict[str, ProcessState] = {}
        unsure = list(files)
        while True:
            states |= {file.header.id: state for file in unsure if (state := self.judge(file))}
            unsure = [file for file in unsure if file.header.id not in states]
            if not unsure:
                return states
            time.sleep(_POLL_S)
            unsure = [reopened(file) for file in unsure]

    def judge(self, file: RecordFile) -> ProcessState | None:
        """Returns the process's state, or None until it has been watched for long enough."""
        header = file.header
        if header.state != State.RUNNING:
            return ProcessState.EXITED if header.state == State.EXITED else ProcessState.SAVED
        if header.keeping is Keeping.FINAL:
            return ProcessState.KILLED
        if is_local(header):
            return ProcessState.SAVED if file.is_copy else _ask_kernel(header)
        if header.keeping is Keeping.BEHIND:
            return ProcessState.SAVED
        # Some file systems give each host other inodes, so a file that changes is no copy.
        still = ProcessState.SAVED if file.is_copy else ProcessState.KILLED
        stopped = header.kept_ns - header.heartbeat_ns > _STOPPED_NS
        moving = ProcessState.STOPPED if stopped else ProcessState.RUNNING
        now_s, latest_ns = time.monotonic(), max(header.heartbeat_ns, header.kept_ns)
        beat_ns, since_s = self._beats.setdefault(header.id, (latest_ns, now_s))
        if latest_ns != beat_ns:
            self._beats[header.id] = latest_ns, now_s
            self._beating.add(header.id)
            return moving
        if now_s - since_s > PATIENCE_S:
            return still
        if header.id in self._beating:
            return moving
        # Its host's wall clock may merely be wrong, so it too is watched for a keeper's next copy.
        seems_old = time.time_ns() - header.unix_offset_ns - latest_ns > LONG_GONE_NS
        return still if seems_old and now_s - since_s >= 1.5 * header.keep_period_ns / 1e9 else None


def age_ns(header: Header, time_ns: int) -> int:
    """How long ago a time in a record of this host was."""
    now_ns = time.monotonic_ns() - _own_time_namespace_offset_ns()
    return now_ns - (time_ns - header.time_namespace_offset_ns)


@functools.cache
def _own_time_namespace_offset_ns() -> int:
    with contextlib.suppress(OSError):  # older kernels have no time namespaces
        _, seconds, nanoseconds = Path("/proc/self/timens_offsets").read_text().split()[:3]
        return int(seconds) * 10**9 + int(nanoseconds)
    return 0


def _ask_kernel(header: Header) -> ProcessState:
    try:
        fields = Path(f"/proc/{header.pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return ProcessState.KILLED
    started_ns = int(fields[19]) * 10**9 // os.sysconf("SC_CLK_TCK")
    process_age_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - started_ns
    reused = process_age_ns + _START_SLACK_NS < age_ns(header, header.created_ns)
    if reused or fields[0] in (b"Z", b"X"):
        return ProcessState.KILLED
    return ProcessState.STOPPED if fields[0] in (b"T", b"t") else ProcessState.RUNNING


def reopened(file: RecordFile) -> RecordFile:
    """Opens a record anew, since that is when a network file system looks for changes."""
    with contextlib.suppress(InputError):
        return open_record(file.path)
    return file
