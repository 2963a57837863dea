"""How well `expected_step_s` predicts real Gloo jobs, each run again without its cause.

Fails unless the median error is within 10%, or 20% for `communication`.
"""

import argparse
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import commlens
from commlens.analysis.stats.report import Report

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.ranks import run_job
from support.slow_jobs import CASES, Case
from targets import require


def report_of(case: Case, *, cause: bool) -> Report:
    with tempfile.TemporaryDirectory() as directory:
        run_job(partial(case.job, cause=cause), case.size, {"COMMLENS_DIR": directory})
        return commlens.load(directory).report()


def measure(case: Case) -> tuple[float, float, float, float]:
    """The error, the step, and the step without the cause as expected and as seen."""
    slowed, fixed_s = report_of(case, cause=True), report_of(case, cause=False).steps.mean_s
    found = (each for each in slowed.slowdowns if (each.kind, each.ranks) == case[3:])
    expected_s = next((each.expected_step_s for each in found), slowed.steps.mean_s)
    return expected_s / fixed_s - 1, slowed.steps.mean_s, expected_s, fixed_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--pairs", type=int, default=3)
    options = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    met = {}
    print(f"{'job':22}{'kind':15}{'step':>9}{'expected':>10}{'run again':>11}{'error':>8}")
    for name in options.cases:
        case = CASES[name]
        pairs = [measure(case) for _ in range(options.pairs)]
        error, *steps_s = statistics.median_low(pairs)
        times = "".join(f"{1e3 * step_s:7.0f} ms" for step_s in steps_s)
        print(f"{name:22}{case.kind:14}{times} {error:+8.1%}", flush=True)
        limit = 0.2 if case.kind == "communication" else 0.1
        met[name] = abs(error) <= limit
    require(met)


if __name__ == "__main__":
    main()
