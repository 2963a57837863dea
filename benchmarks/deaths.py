"""Kills one rank of a real job many times under each launcher, and then all ranks at once.

Fails unless the victim alone is named in 98% of the runs, and no innocent rank is ever sure.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from targets import require

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.kills import EVERYONE, LAUNCHERS, SIZE, killed_job

CASES = (*LAUNCHERS, "sweep", "everyone")


def judge(case: str, seed: int) -> tuple[bool, bool, bool]:
    """Whether just the killed ranks are named, whether as sure, and whether another rank is."""
    everyone = case == "everyone"
    with tempfile.TemporaryDirectory() as directory:
        launcher = "fork" if everyone else case
        victim, findings = killed_job(launcher, seed, Path(directory), everyone=everyone)
    named = {rank for each in findings for rank in each.ranks}
    sure = {rank for each in findings if not each.suspected for rank in each.ranks}
    is_right = named == (set(range(SIZE)) if victim == EVERYONE else {victim})
    if not is_right or sure - {victim}:
        print(f"{case}, seed {seed}: {[each.message for each in findings]}", file=sys.stderr)
    return is_right, is_right and sure == named, bool(sure - {victim})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--runs", type=int, default=100)
    options = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    met = {}
    with ThreadPoolExecutor(2) as pool:
        for case in options.cases:
            results = pool.map(partial(judge, case), range(options.runs))
            right, sure, unjust = map(sum, zip(*results, strict=True))
            counts = f"right in {right} of {options.runs}, and sure in {sure}"
            print(f"{case:10}{counts}; an innocent rank is sure in {unjust}", flush=True)
            met[case] = not unjust and (case not in LAUNCHERS or right >= 0.98 * options.runs)
    require(met)


if __name__ == "__main__":
    main()
