"""Has the job that `commlens run` started looked after, and ends it only if that was asked for."""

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
from commlens.errors import warn
from commlens.views.text import printable

HUNG_STATUS = 75  # sysexits.h's EX_TEMPFAIL: try again later
_T = TypeVar("_T")
_POLL_S = 1.0
_PATIENCE_S = 2.0  # with the file system, where the job's start or our exit waits for it
_LIMIT_S = 300  # for the last diagnosis, and the commands that hear of it
_HUNG_MARK = ".hung-"
# Polars and NumPy would each start a thread for every core, which counts against the job's limit.
_FEW_THREADS = {"POLARS_MAX_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Orders:
    directory: str
    stuck_after_s: float
    kills: bool
    on_finding: str | None
    run_id: str  # in the name and the header of each record that the command makes


@dataclass(frozen=True)
class Hang:
    """A job that is being ended."""

    run_ids: list[str]
    is_whole: bool  # every rank has a record
    job_id: str  # of the `run` that found it


class Supervisor:
    """A launcher may have started one for each rank or host.

    Then the first speaks for all that share its directory, and if it ends the job, it leaves a mark
    there that names the others. A host with a directory of its own speaks for itself.
    """

    def __init__(self, orders: Orders, grace_s: float) -> None:
        self._directory, self._grace_s = Path(orders.directory), grace_s
        self._earlier = _promptly(self._names) or set()
        self._orders = orders
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._lookout: subprocess.Popen[bytes] | None = None
        self._ender: threading.Thread | None = None

    def watch(self, pid: int) -> None:
        _in_background(self._watch, pid)

    def finish(self, *, failed: bool) -> tuple[set[str] | None, bool]:
        """The job's records, unless the file system doesn't answer; and whether the job hung."""
        with self._lock:
            self._ended.set()
        names = _promptly(self._new_names)
        records = None if names is None else self._own_records(names)
        hung = self._ender is not None or (
            failed and bool(names and _promptly(lambda: self._hears_of_hang(names)))
        )
        if self._ender:
            self._ender.join()
        elif failed and not hung and names and self._speaks(names):
            self._lookout = self._lookout or self._start_lookout()
            _send(self._lookout, "failed")
        elif self._lookout and not self._orders.on_finding:
            self._lookout.kill()
        if self._lookout:
            assert self._lookout.stdin is not None
            try:
                self._lookout.stdin.close()
                self._lookout.wait(_LIMIT_S if records else 0)
            except subprocess.TimeoutExpired:
                self._lookout.kill()
        return records, hung

    def _names(self) -> set[str]:
        try:
            return set(os.listdir(self._directory))
        except OSError:
            return set()

    def _new_names(self) -> set[str]:
        return self._names() - self._earlier

    def _own_records(self, names: set[str]) -> set[str]:
        own = self._orders.run_id
        return {name for name in _records_among(names) if own in name.split(".")[-2].split("-")}

    def _speaks(self, names: set[str]) -> bool:
        own = self._own_records(names)
        rank, _, local_rank, _ = settings.launcher_place() or (0, 1, 0, 1)
        if not own or rank == 0 or any(name.startswith("rank-0.") for name in own):
            return bool(own)
        hosts = {name.split(".")[1] for name in own}
        return local_rank == 0 and all(
            name.split(".")[1] in hosts and not name.startswith("rank-0.")
            for name in _records_among(names)
        )

    def _hears_of_hang(self, names: set[str]) -> bool:
        """A command that has no record yet is known by its launcher, if the job lacks ranks."""
        if not self._orders.kills:
            return False
        unrecorded_job_id = None if self._own_records(names) else settings.job_id() or None
        for name in (each for each in names if each.startswith(_HUNG_MARK)):
            with contextlib.suppress(OSError, ValueError, TypeError):  # it is still being written
                hang = Hang(**json.loads((self._directory / name).read_bytes()))
                is_lacking = not hang.is_whole and hang.job_id == unrecorded_job_id
                if is_lacking or self._orders.run_id in hang.run_ids:
                    return True
        return False

    def _watch(self, pid: int) -> None:
        due_s: float | None = time.monotonic() + self._orders.stuck_after_s
        is_first = (settings.launcher_place() or (0,))[0] == 0
        pause_s = min(self._orders.stuck_after_s / 4, _POLL_S)
        while not self._ended.wait(pause_s):
            names = self._new_names()
            records = self._own_records(names)
            if self._hears_of_hang(names):
                self._end_job(pid)
                return
            if not records and is_first and due_s and time.monotonic() > due_s:
                due_s = None
                warn(printable(f"nothing is recorded so far: {why_no_record(self._directory)}"))
            speaks = self._speaks(names)
            with self._lock:
                if self._ended.is_set():
                    return
                if speaks and self._lookout is None:
                    self._lookout = self._start_lookout()
                    _in_background(self._listen, self._lookout, pid)
                elif self._lookout and not speaks:  # another host's records have come
                    lookout, self._lookout = self._lookout, None
                    lookout.kill()
            if records and not speaks and not self._orders.kills:
                return
            pause_s = max(pause_s, len(names) / 1000)  # each host lists them

    def _start_lookout(self) -> "subprocess.Popen[bytes]":
        lookout = subprocess.Popen(
            [sys.executable, "-m", "commlens.commands.lookout"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=sys.stderr,  # open even if ours was closed
            env=os.environ | _FEW_THREADS,
            start_new_session=True,
        )
        _send(lookout, json.dumps(asdict(self._orders)))
        return lookout

    def _listen(self, lookout: "subprocess.Popen[bytes]", pid: int) -> None:
        assert lookout.stdout is not None
        # A user's sitecustomize may print other lines.
        if line := next((each for each in lookout.stdout if each.startswith(b'{"run_ids"')), b""):
            _promptly(lambda: self._leave_mark(line))
            self._end_job(pid)
        elif lookout is self._lookout and not self._ended.is_set():
            warn("the job is no longer watched for hangs, since the process for that has ended")

    def _leave_mark(self, hang: bytes) -> None:
        with contextlib.suppress(OSError):
            (self._directory / f"{_HUNG_MARK}{self._orders.run_id}").write_bytes(hang)

    def _end_job(self, pid: int) -> None:
        from commlens.commands.ending import end_tree

        with self._lock:
            if self._ender is None and not self._ended.is_set():
                self._ender = threading.Thread(target=end_tree, args=(pid, self._grace_s))
                self._ender.start()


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


def _send(lookout: "subprocess.Popen[bytes]", line: str) -> None:
    assert lookout.stdin is not None
    with contextlib.suppress(OSError):
        lookout.stdin.write(f"{line}\n".encode())


def _promptly(action: Callable[[], _T]) -> _T | None:
    """None if the file system keeps it waiting."""
    results: list[_T] = []
    thread = threading.Thread(target=lambda: results.append(action()), daemon=True)
    thread.start()
    thread.join(_PATIENCE_S)
    return results[0] if results else None


def why_no_record(directory: Path) -> str:
    if settings.disabled():
        return "COMMLENS_DISABLE is set"
    existing = next(
        each for each in (directory, *directory.absolute().parents) if os.path.exists(each)
    )
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return f"{existing} is not a directory that can be written to"
    return (
        "no process has come to init_process_group with commlens loaded. It is loaded through "
        "PYTHONPATH, which `python -I`, ssh and containers drop. Records count as this command's "
        f"only if {settings.RUN_IDS} reaches their processes too"
    )
