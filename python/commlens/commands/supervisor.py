"""Diagnoses the job that `commlens run` has started. It only ever reads and prints."""

import contextlib
import math
import os
import random
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

from commlens.capture import settings
from commlens.errors import InputError, warn
from commlens.views.text import printable

_EVENTS = 2_000_000  # that are compared, since the job needs its host's memory
_SAMPLED = 16  # records whose headers are watched
_LOOKS = 8  # in the time that makes an op stuck
_LIMIT_S = 300


class Supervisor:
    """`check` runs in a process of its own, so this one stays small and quick with signals."""

    def __init__(self, directory: Path, stuck_after_s: float) -> None:
        self._directory, self._stuck_after_s = directory, stuck_after_s
        self._earlier = self._records()
        # A launcher may have started one of us for each rank or node.
        self._speaks = (settings.launcher_place() or (0,))[0] == 0
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._checker: subprocess.Popen[str] | None = None
        self._counts: dict[str, tuple[int, float]] = {}  # by record: its events, and since when

    def new_records(self) -> set[str]:
        return self._records() - self._earlier

    def watch(self) -> None:
        """Prints the diagnosis once, if the job sticks."""
        if self._speaks:
            threading.Thread(target=self._watch, daemon=True).start()

    def finish(self, *, failed: bool) -> None:
        with self._lock:
            self._ended.set()
            if self._checker:
                self._checker.kill()
        if failed and self._speaks and self.new_records():
            self._say("the command failed", _findings_of(self._start_check()))

    def _records(self) -> set[str]:
        try:
            return {name for name in os.listdir(self._directory) if name.endswith(".commlens")}
        except OSError:
            return set()

    def _watch(self) -> None:
        look_s = pause_s = min(self._stuck_after_s / _LOOKS, threading.TIMEOUT_MAX)
        due_s = time.monotonic() + self._stuck_after_s
        while not self._ended.wait(pause_s):
            if time.monotonic() > due_s:
                due_s = math.inf
                if not self.new_records():
                    warn(printable(f"nothing is recorded so far: {why_no_record(self._directory)}"))
            still_s, pause_s = self._longest_stillness_s(), look_s
            if still_s < self._stuck_after_s:
                continue
            with self._lock:
                if self._ended.is_set():
                    return
                checker = self._checker = self._start_check()
            if text := _findings_of(checker):
                self._say("the job looks stuck, and is left running", text)
                return
            pause_s = min(still_s / 4, self._stuck_after_s)  # a rank may idle for hours

    def _longest_stillness_s(self) -> float:
        """How long one of the sampled ranks has launched no op."""
        from commlens.readers.record_file import open_record
        from commlens.record.layout import MIRROR_SUFFIX

        now_s, counts = time.monotonic(), self._counts
        names = sorted(self.new_records() - counts.keys())
        for name in random.sample(names, min(len(names), _SAMPLED - len(counts))):
            counts[name] = -1, now_s
        for name in list(counts):
            mirror = self._directory / f"{name}{MIRROR_SUFFIX}"
            with contextlib.suppress(InputError):
                events = open_record(
                    mirror if mirror.exists() else mirror.with_suffix("")
                ).header.events
                if events != counts[name][0]:
                    counts[name] = events, now_s
        return max((now_s - since_s for _, since_s in counts.values()), default=0)

    def _start_check(self) -> "subprocess.Popen[str]":
        options = [f"--stuck-after={self._stuck_after_s}", f"--newest={_EVENTS}"]
        return subprocess.Popen(
            [sys.executable, "-m", "commlens", "check", *options, "--", str(self._directory)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            errors="replace",
        )

    def _say(self, occasion: str, findings: str) -> None:
        if findings:
            source = printable(f"commlens check {shlex.quote(str(self._directory))}")
            with contextlib.suppress(OSError):
                sys.stderr.write(f"commlens: {occasion}. `{source}` says:\n\n{findings}\n")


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
        "PYTHONPATH, which `python -I`, ssh and containers drop"
    )


def _findings_of(checker: "subprocess.Popen[str]") -> str:
    try:
        text = checker.communicate(timeout=_LIMIT_S)[0]
    except subprocess.TimeoutExpired:
        checker.kill()
        return ""
    return text if checker.returncode == 1 else ""
