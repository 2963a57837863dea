"""Runs a command, and measures its time and the memory of all its processes."""

import contextlib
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


def _peak_kib(pid: int) -> int:
    """Not from wait4, whose figure includes what the parent had at the fork."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return 0


def measure(*command: object, status: int = 0) -> Cost:
    with tempfile.TemporaryFile("w+") as output:
        began_s, looks, most_kib = time.perf_counter(), 0, 0
        process = subprocess.Popen(list(map(str, command)), stdout=output)
        while process.poll() is None:
            looks += 1
            most_kib = max(most_kib, (_peak_kib if looks % 25 else _tree_kib)(process.pid))
            time.sleep(0.01)
        seconds = time.perf_counter() - began_s
        if process.returncode != status:
            raise SystemExit(f"{command} ended with {process.returncode}")
        output.seek(0)
        return Cost(seconds, most_kib / 1024, output.read())
