"""Runs each of the tests' real hangs many times, since races decide how such a job ends.

Fails unless `check` is right every time, both while the job hangs and after it was killed.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.hangs import HANGS, checks_of, verdict_of


def is_right(name: str) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        checks = checks_of(HANGS[name], Path(directory))
    wrong = [check for check in checks if verdict_of(check) != [HANGS[name][1:4]]]
    for check in wrong:
        print(f"{name}: {[each.message for each in check.findings]}", file=sys.stderr)
    return not wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(HANGS))
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    missed = 0
    with ThreadPoolExecutor(2) as pool:
        for name in options.names:
            right = sum(pool.map(is_right, [name] * options.runs))
            print(f"{name:26}right in {right} of {options.runs}", flush=True)
            missed += options.runs - right
    if missed:
        sys.exit("a target is missed")


if __name__ == "__main__":
    main()
