"""How often `check` names exactly the ranks at fault, in simulated jobs with every kind of fault.

Fails unless that is so in 99% of them, and no healthy job has a finding.
"""

import argparse
import itertools
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.drawn_faults import KINDS, check_drawn
from support.native import Writers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=30 * len(KINDS), help="with a fault")
    parser.add_argument("--healthy", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()

    kinds = [*itertools.islice(itertools.cycle(KINDS), options.jobs), *[None] * options.healthy]
    wrong: Counter[str | None] = Counter()
    with tempfile.TemporaryDirectory() as build:
        writers = Writers(Path(build), "-O2")
        for seed, kind in enumerate(kinds, options.first_seed):
            findings, ranks = check_drawn(writers, kind, seed)
            if {rank for finding in findings for rank in finding.ranks} != ranks:
                wrong[kind] += 1
                print(f"seed {seed}, {kind} {ranks}: {[each.message for each in findings]}")
    false_alarms = wrong.pop(None, 0)
    print(f"the exact ranks in {options.jobs - wrong.total()} of {options.jobs} jobs with a fault")
    print(f"a finding in {false_alarms} of {options.healthy} healthy jobs")
    if false_alarms or wrong.total() > 0.01 * options.jobs:
        sys.exit("a target is missed")


if __name__ == "__main__":
    main()
