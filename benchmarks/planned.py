"""What the benchmarks on planned jobs share. Started on the emulated GPU, they use that."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import emulator, planned_jobs

if TYPE_CHECKING:
    from commlens.run import Run

DEVICE = "cuda" if emulator.is_present() else "cpu"


class Runs:
    """Records jobs, each into a directory of its own."""

    def __init__(self, description: str) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("names", nargs="*", help="of the jobs to run; all by default")
        parser.add_argument("--pairs", type=int, default=3, help="of which the median counts")
        parser.add_argument("--keep", type=Path, help="record into this directory")
        self._options, self._scratch = parser.parse_args(), tempfile.TemporaryDirectory()
        self.pairs = range(self._options.pairs)
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCH_CPP_LOG_LEVEL": "ERROR"}

    def chosen(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in (self._options.names or names)]

    def record(self, name: str, plan: planned_jobs.Plan) -> tuple["Run", float]:
        """The run, and the mean step by the job's own clock."""
        import commlens  # not at the top, since each rank imports this before it has its settings

        directory = Path(self._options.keep or self._scratch.name, name)
        shutil.rmtree(directory, ignore_errors=True)
        step_s = planned_jobs.record(plan, directory, DEVICE)
        return commlens.load(directory), step_s
