"""Runs each real hang and silent fault of the tests many times, since races decide their ends.

Fails unless `check` is right every time, both while the job hangs and after it was killed.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import hangs, silent_jobs
from support.backends import BACKENDS
from support.hangs import HANGS
from support.silent_jobs import SILENT


def is_right(name: str, backend: str) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        try:
            if name in SILENT:
                check = silent_jobs.check_of(SILENT[name], BACKENDS[backend], Path(directory))
                silent_jobs.assert_is_right(SILENT[name], check)
            else:
                joiner = None if backend == "gloo" else BACKENDS[backend]
                for check in hangs.checks_of(HANGS[name], Path(directory), joiner):
                    hangs.assert_is_right(HANGS[name], check)
        except AssertionError as error:
            print(f"{name}: {error}", file=sys.stderr)
            return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*HANGS, *SILENT])
    parser.add_argument("--backend", choices=["gloo", "nccl", "nccl2"], default="gloo")
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    missed = 0
    with ThreadPoolExecutor(2) as pool:
        for name in options.names:
            right = sum(pool.map(is_right, [name] * options.runs, [options.backend] * options.runs))
            print(f"{name:34}right in {right} of {options.runs}", flush=True)
            missed += options.runs - right
    if missed:
        sys.exit("a target is missed")


if __name__ == "__main__":
    main()
