"""Watches over the job that `commlens run` started, and ends it only if that was asked for."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from commlens.capture import settings
from commlens.commands import launchers
from commlens.errors import warn
from commlens.views.text import printable

HUNG_STATUS = 75  # sysexits.h's EX_TEMPFAIL: try again later
_T = TypeVar("_T")
_POLL_S = 1.0  # between listings of the directory, which may be on a shared file system
# A frozen file system must not hold up the job's start or our exit for longer than this.
_FILE_SYSTEM_TIMEOUT_S = 2.0
_LIMIT_S = 300  # for the last diagnosis of a large job, and the --on-finding commands after it
_HANG_FILE = ".hung-"
# Polars and NumPy would each start a thread for every core, which counts against the job's limit.
_FEW_THREADS = {"POLARS_MAX_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class MonitorOptions:
    """What `commlens run` tells its monitor process, as a line of JSON."""

    directory: str
    stuck_after_s: float
    kills: bool
    on_finding: str | None
    run_id: str  # in the name and the header of each record that the command makes
    verdict_board: str  # its path


@dataclass(frozen=True)
class Hang:
    """Identifies a hung job that is being ended, to the other `commlens run` processes of it."""

    run_ids: list[str]
    is_whole: bool  # every rank has a record
    job_id: str  # of the `run` that found it


class Supervisor:
    """Starts the monitor process for one `commlens run`, and ends the job if that reports a hang.

    A launcher may have started a `commlens run` for each rank or host. Then the first is the leader
    of all that share its directory: it alone monitors, and if it ends the job, it leaves a file
    there that names the others. A host with a directory of its own is its own leader.
    """

    def __init__(self, options: MonitorOptions, grace_s: float) -> None:
        self._directory, self._grace_s = Path(options.directory), grace_s
        self._earlier = _with_timeout(self._names) or set()
        self._options = options
        self.programs: set[str] = set()  # that were seen to run while nothing was recorded
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._monitor: subprocess.Popen[bytes] | None = None
        self._killer: threading.Thread | None = None

    def watch(self, pid: int) -> None:
        _in_background(self._watch, pid)

    def finish(self, *, failed: bool) -> tuple[set[str] | None, bool]:
        """Returns the job's records, or None if the file system hangs; and whether the job hung."""
        with self._lock:
            self._ended.set()
        names = _with_timeout(self._new_names)
        records = None if names is None else self._own_records(names)
        hung = self._killer is not None or (
            failed and bool(names and _with_timeout(lambda: self._finds_hang_file(names)))
        )
        if self._killer:
            self._killer.join()
        elif failed and not hung and names and self._is_leader(names):
            self._monitor = self._monitor or self._start_monitor()
            _send(self._monitor, "failed")
        elif self._monitor and not self._options.on_finding:
            self._monitor.kill()
        if self._monitor:
            assert self._monitor.stdin is not None
            try:
                self._monitor.stdin.close()
                self._monitor.wait(_LIMIT_S if records else 0)
            except subprocess.TimeoutExpired:
                self._monitor.kill()
        return records, hung

    def _names(self) -> set[str]:
        try:
            return set(os.listdir(self._directory))
        except OSError:
            return set()

    def _new_names(self) -> set[str]:
        return self._names() - self._earlier

    def _own_records(self, names: set[str]) -> set[str]:
        own = self._options.run_id
        return {name for name in _records_among(names) if own in name.split(".")[-2].split("-")}

    def _is_leader(self, names: set[str]) -> bool:
        own = self._own_records(names)
        rank, _, local_rank, _ = settings.launcher_place() or (0, 1, 0, 1)
        if not own or rank == 0 or any(name.startswith("rank-0.") for name in own):
            return bool(own)
        hosts = {name.split(".")[1] for name in own}
        return local_rank == 0 and all(
            name.split(".")[1] in hosts and not name.startswith("rank-0.")
            for name in _records_among(names)
        )

    def _finds_hang_file(self, names: set[str]) -> bool:
        """A command that has no record yet is known by its launcher, if the job lacks ranks."""
        if not self._options.kills:
            return False
        unrecorded_job_id = None if self._own_records(names) else settings.job_id() or None
        for name in (each for each in names if each.startswith(_HANG_FILE)):
            with contextlib.suppress(OSError, ValueError, TypeError):  # it is still being written
                hang = Hang(**json.loads((self._directory / name).read_bytes()))
                is_lacking = not hang.is_whole and hang.job_id == unrecorded_job_id
                if is_lacking or self._options.run_id in hang.run_ids:
                    return True
        return False

    def _watch(self, pid: int) -> None:
        due_s: float | None = time.monotonic() + self._options.stuck_after_s
        is_first = (settings.launcher_place() or (0,))[0] == 0
        pause_s = min(self._options.stuck_after_s / 4, _POLL_S)
        while not self._ended.wait(pause_s):
            names = self._new_names()
            records = self._own_records(names)
            if self._finds_hang_file(names):
                self._end_job(pid)
                return
            if not records and is_first and due_s:
                self.programs = self.programs | launchers.programs_under(pid)
            if not records and is_first and due_s and time.monotonic() > due_s:
                due_s = None
                why = why_no_record(self._directory, self.programs)
                warn(printable(f"nothing is recorded so far: {why}"))
            is_leader = self._is_leader(names)
            with self._lock:
                if self._ended.is_set():
                    return
                if is_leader and self._monitor is None:
                    self._monitor = self._start_monitor()
                    _in_background(self._listen, self._monitor, pid)
                elif self._monitor and not is_leader:  # another host's records have appeared
                    monitor, self._monitor = self._monitor, None
                    monitor.kill()
            if records and not is_leader and not self._options.kills:
                return
            pause_s = max(pause_s, len(names) / 1000)  # each host lists them

    def _start_monitor(self) -> "subprocess.Popen[bytes]":
        monitor = subprocess.Popen(
            [sys.executable, "-m", "commlens.commands.monitor_process"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=sys.stderr,  # open even if ours was closed
            env=os.environ | _FEW_THREADS,
            start_new_session=True,
        )
        _send(monitor, json.dumps(asdict(self._options)))
        return monitor

    def _listen(self, monitor: "subprocess.Popen[bytes]", pid: int) -> None:
        assert monitor.stdout is not None
        # A user's sitecustomize may print other lines.
        if line := next((each for each in monitor.stdout if each.startswith(b'{"run_ids"')), b""):
            _with_timeout(lambda: self._write_hang_file(line))
            self._end_job(pid)
        elif monitor is self._monitor and not self._ended.is_set():
            warn("the job is no longer watched for hangs, since its monitor process has ended")

    def _write_hang_file(self, hang: bytes) -> None:
        with contextlib.suppress(OSError):
            (self._directory / f"{_HANG_FILE}{self._options.run_id}").write_bytes(hang)

    def _end_job(self, pid: int) -> None:
        from commlens.commands.process_tree import end_tree

        with self._lock:
            if self._killer is None and not self._ended.is_set():
                self._killer = threading.Thread(target=end_tree, args=(pid, self._grace_s))
                self._killer.start()


def _records_among(names: set[str]) -> set[str]:
    return {name for name in names if name.startswith("rank-") and name.endswith(".commlens")}


def _in_background(action: Callable[..., None], *arguments: object) -> None:
    """The job may have used up the user's threads, and it comes first."""

    def not_watched(error: Exception) -> None:
        warn(f"the job is not watched for hangs: {error}")

    def guarded() -> None:
        try:
            action(*arguments)
        except OSError as error:
            not_watched(error)

    try:
        threading.Thread(target=guarded, daemon=True).start()
    except RuntimeError as error:
        not_watched(error)


def _send(monitor: "subprocess.Popen[bytes]", line: str) -> None:
    assert monitor.stdin is not None
    with contextlib.suppress(OSError):
        monitor.stdin.write(f"{line}\n".encode())


def _with_timeout(action: Callable[[], _T]) -> _T | None:
    """Returns the action's result, or None if the file system keeps it waiting."""
    results: list[_T] = []
    thread = threading.Thread(target=lambda: results.append(action()), daemon=True)
    thread.start()
    thread.join(_FILE_SYSTEM_TIMEOUT_S)
    return results[0] if results else None


def why_no_record(directory: Path, programs: set[str]) -> str:
    if settings.disabled():
        return "COMMLENS_DISABLE is set"
    existing = next(
        each for each in (directory, *directory.absolute().parents) if os.path.exists(each)
    )
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return f"{existing} is not a directory that can be written to"
    return launchers.way_out(programs) or (
        "no process has reached init_process_group with commlens loaded. It is loaded through "
        "PYTHONPATH, which `python -I`, ssh and containers drop. Records count as this command's "
        f"only if {settings.RUN_IDS} reaches their processes too"
    )
