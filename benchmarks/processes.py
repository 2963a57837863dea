"""Runs a command, and measures its time and the memory of all its processes."""

import contextlib
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cost:
    seconds: float
    mib: float
    output: str


def _tree_kib(pid: int) -> int:
    """Proportional sizes, so that pages which forked workers share count once."""
    with contextlib.suppress(OSError, IndexError):
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        return own + sum(
            _tree_kib(int(child)) for each in lists for child in each.read_text().split()
        )
    return 0


def measure(*command: object) -> Cost:
    with tempfile.TemporaryFile("w+") as output:
        began_s, looked_s, most_kib = time.perf_counter(), 0.0, 0
        process = subprocess.Popen(list(map(str, command)), stdout=output)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if time.perf_counter() - looked_s > 0.25:
                looked_s, most_kib = time.perf_counter(), max(most_kib, _tree_kib(process.pid))
            time.sleep(0.01)
        seconds = time.perf_counter() - began_s
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        if process.returncode:
            raise SystemExit(f"{command} ended with {process.returncode}")
        output.seek(0)
        return Cost(seconds, max(most_kib, ended[2].ru_maxrss) / 1024, output.read())
