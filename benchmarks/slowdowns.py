"""How often `report` finds the right slowdowns, on simulated jobs with none, one or two faults.

Fails unless the kinds and their exact ranks are right in 97% of the jobs with faults, and at most
1% of the healthy ones get a slowdown other than `communication`.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import commlens

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.drawn_jobs import NOTICEABLE, draw_job, is_right
from support.native import Writers
from support.simulator import simulate, write
from targets import highest_share, require


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=750)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()

    right, errors, hidden = defaultdict(list), defaultdict(list), 0
    with tempfile.TemporaryDirectory() as build:
        writers = Writers(Path(build), "-O2")
        for seed in range(options.first_seed, options.first_seed + options.jobs):
            job, faults = draw_job(seed)
            with tempfile.TemporaryDirectory() as directory:
                write(simulate(job), writers, Path(directory))
                report = commlens.load(directory).report()
            counted = report.steps is not None and report.steps.count == job.steps
            right[len(faults)].append(counted and is_right(report.slowdowns, faults))
            hidden += sum(fault.gain < NOTICEABLE for fault in faults)
            found = {(each.kind, each.ranks): each for each in report.slowdowns}
            for fault in faults:
                if slowdown := found.get((fault.kind, fault.ranks)):
                    true_s = simulate(fault.mended).step_s
                    errors[fault.kind].append(abs(slowdown.expected_step_s / true_s - 1))
            if not right[len(faults)][-1]:
                drawn = [(fault.kind, fault.ranks, round(fault.gain, 2)) for fault in faults]
                print(f"seed {seed}: drew {drawn}, found {list(found)}", file=sys.stderr)

    for count, name in enumerate(("healthy", "one fault", "two faults")):
        print(f"{name}: right in {sum(right[count])} of {len(right[count])}")
    print(f"{hidden} faults gain under {NOTICEABLE:.0%} when mended, and so need not be found")
    for kind, shares in sorted(errors.items()):
        median, high = np.quantile(shares, [0.5, 0.95])
        error = f"{median:.1%}, at p95 {high:.1%}"
        print(f"{kind}, {len(shares)} found: the step without it is off by {error}")
    targets = {"slow jobs": (right[1] + right[2], 0.97), "healthy jobs": (right[0], 0.99)}
    require(
        {
            f"{least:.0%} of {name}": highest_share(sum(each), len(each)) >= least
            for name, (each, least) in targets.items()
        }
    )


if __name__ == "__main__":
    main()
