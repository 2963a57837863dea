"""Finds out whether the process behind a record is still there, without its help."""

import contextlib
import functools
import os
import time
from collections.abc import Iterable
from pathlib import Path

from commlens.errors import InputError
from commlens.readers.record_file import RecordFile, open_record
from commlens.record.header import Header
from commlens.record.layout import State
from commlens.tables.job import Life

PATIENCE_S = 6  # three of a mirror's periods
LONG_GONE_NS = 600 * 10**9  # more than the wall clocks of two hosts are taken to differ by
_POLL_S = 0.05
_START_SLACK_NS = 10**9


class Watcher:
    """Asks the kernel about a process on this host, and otherwise watches for a heartbeat.

    Watching needs no agreement between clocks. A watcher that is kept remembers what it saw, and
    so doesn't wait for the same dead rank twice.
    """

    def __init__(self) -> None:
        self._beats: dict[str, tuple[int, float]] = {}  # by record: the last, and when it was new
        self._beating: set[str] = set()

    def observe(self, files: Iterable[RecordFile]) -> dict[str, Life]:
        """By record id. It takes up to `PATIENCE_S` if a process elsewhere has just died."""
        lives: dict[str, Life] = {}
        unsure = list(files)
        while True:
            lives |= {file.header.id: life for file in unsure if (life := self._judge(file.header))}
            unsure = [file for file in unsure if file.header.id not in lives]
            if not unsure:
                return lives
            time.sleep(_POLL_S)
            unsure = [_reopened(file) for file in unsure]

    def _judge(self, header: Header) -> Life | None:
        if header.state != State.RUNNING:
            return Life.EXITED if header.state == State.EXITED else Life.SAVED
        if is_local(header):
            return _ask_kernel(header)
        now_s = time.monotonic()
        beat_ns, since_s = self._beats.setdefault(header.id, (header.heartbeat_ns, now_s))
        if header.heartbeat_ns != beat_ns:
            self._beats[header.id] = header.heartbeat_ns, now_s
            self._beating.add(header.id)
            return Life.RUNNING
        if now_s - since_s > PATIENCE_S:
            return Life.KILLED
        if header.id in self._beating:
            return Life.RUNNING
        return Life.KILLED if time.time_ns() - header.heartbeat_unix_ns > LONG_GONE_NS else None


def is_local(header: Header) -> bool:
    return (header.boot_id, header.pid_namespace) == _own_kernel()


@functools.cache
def _own_kernel() -> tuple[str, int] | None:
    with contextlib.suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # Other users' processes can be hidden, and then their absence shows nothing.
        os.stat("/proc/1/stat")
        return boot_id, os.stat("/proc/self/ns/pid").st_ino
    return None


def _ask_kernel(header: Header) -> Life:
    try:
        fields = Path(f"/proc/{header.pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return Life.KILLED
    started_ns = int(fields[19]) * 10**9 // os.sysconf("SC_CLK_TCK")
    age_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - started_ns
    reused = time.time_ns() - age_ns > header.heartbeat_unix_ns + _START_SLACK_NS
    if reused or fields[0] in (b"Z", b"X"):
        return Life.KILLED
    return Life.STOPPED if fields[0] in (b"T", b"t") else Life.RUNNING


def _reopened(file: RecordFile) -> RecordFile:
    """Opened anew, since that is when a network file system looks for changes."""
    with contextlib.suppress(InputError):
        return open_record(file.path)
    with contextlib.suppress(InputError):  # a mirror goes when its process exits
        return open_record(file.path.with_suffix("")) if file.is_mirror else file
    return file
