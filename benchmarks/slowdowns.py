"""How often `report` finds a slowdown, against its size, on simulated jobs with up to two faults.

A fault's size is what the simulated job gains when only that fault is fixed, and that of
`communication` what it gains from instant transfers. A fault is found if a slowdown has its kind
and exactly its ranks. Any other slowdown is a false finding, as is `communication` in a job that
would gain less than the report's floor.

Fails unless 97% of the faults above that floor are found, and at most 1% of the jobs without a
fault have a false finding. The floor of `communication` is higher, by what every job has exposed.
"""

import argparse
import bisect
import itertools
import json
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

import commlens
from commlens.analysis.whatif.significance import EXPOSED, MIN_GAIN

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.drawn_jobs import Fault, draw_job_of_any_severity
from support.native import Writers
from support.simulator import simulate, write
from targets import require

SIZES = sorted({0.01, 0.02, MIN_GAIN, 0.06, 0.1, MIN_GAIN + EXPOSED, 0.25})  # where columns begin


class Score(NamedTuple):
    """How the report did on one job."""

    faults: list[Fault]
    errors: dict[Fault, float]  # of the predicted step, for each fault that was found
    false_kinds: list[str]
    has_true_steps: bool

    @property
    def missed(self) -> list[Fault]:
        return [each for each in self.faults if is_above_floor(each) and each not in self.errors]

    @property
    def is_right(self) -> bool:
        return self.has_true_steps and not self.missed and not self.false_kinds


def is_above_floor(fault: Fault) -> bool:
    return fault.gain >= MIN_GAIN + EXPOSED * (fault.kind == "communication")


def record(seed: int, max_size: int, writers: Writers, directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    job, faults = draw_job_of_any_severity(seed, max_size)
    write(simulate(job), writers, directory / "job")
    (directory / "truth.json").write_text(json.dumps({"steps": job.steps, "faults": faults}))


def score(directory: Path) -> Score:
    truth = json.loads((directory / "truth.json").read_text())
    faults = [Fault(kind, tuple(ranks), *figures) for kind, ranks, *figures in truth["faults"]]
    report = commlens.load(directory / "job").report()
    real = {
        (each.kind, each.ranks): each
        for each in faults
        if each.kind != "communication" or each.gain >= MIN_GAIN
    }
    errors, false_kinds = {}, []
    for slowdown in (each for each in report.slowdowns if each.kind != "bubble"):  # by design
        fault = real.get((slowdown.kind, slowdown.ranks))
        if fault and fault not in errors:
            errors[fault] = abs((slowdown.expected_step_s or 0) / fault.fixed_step_s - 1)
        elif not fault or fault.kind != "communication":  # which has a slowdown for each op
            false_kinds.append(slowdown.kind)
    has_true_steps = report.steps is not None and report.steps.count == truth["steps"]
    result = Score(faults, errors, false_kinds, has_true_steps)
    if not result.is_right:
        drawn = [(each.kind, each.ranks, round(each.gain, 3)) for each in faults]
        found = [(each.kind, each.ranks) for each in report.slowdowns]
        steps = "" if has_true_steps else ", and the wrong number of steps"
        print(f"seed {directory.name}: drew {drawn}, found {found}{steps}", file=sys.stderr)
    return result


def print_found_by_size(scores: list[Score]) -> None:
    found = defaultdict(list)
    for each in scores:
        for fault in each.faults:
            found[fault.kind, bisect.bisect(SIZES, fault.gain)].append(fault in each.errors)
    columns = [f"{low * 100:.0f}-{high:.0%}" for low, high in itertools.pairwise([0, *SIZES, 1])]
    print(f"{'found, by gain':14}", *(f"{column:>12}" for column in columns), sep="")
    for kind in sorted({kind for kind, _ in found}):
        cells = (found[kind, index] for index in range(len(columns)))
        print(f"{kind:14}", *(f"{f'{sum(cell)} of {len(cell)}':>12}" for cell in cells), sep="")


def print_errors(scores: list[Score]) -> None:
    errors = defaultdict(list)
    for each in scores:
        for fault, error in each.errors.items():
            errors[fault.kind].append(error)
    for kind, own in sorted(errors.items()):
        median, high = np.quantile(own, [0.5, 0.95])
        off = f"off by {median:.1%}, and at p95 by {high:.1%}"
        caveat = ", from a step in which all transfers are instant" * (kind == "communication")
        print(f"{kind}: the predicted step is {off}{caveat}")


def summarise(scores: list[Score]) -> None:
    print_found_by_size(scores)
    print_errors(scores)
    # Every job has its communication among its faults.
    healthy = [each for each in scores if len(each.faults) == 1]
    for name, jobs in (("without", healthy), ("with", [e for e in scores if len(e.faults) > 1])):
        kinds = Counter(kind for each in jobs for kind in each.false_kinds)
        wrong = sum(bool(each.false_kinds) for each in jobs)
        print(f"false findings in {wrong} of {len(jobs)} jobs {name} a fault: {dict(kinds)}")
    needed = sum(is_above_floor(fault) for each in scores for fault in each.faults)
    found = needed - sum(len(each.missed) for each in scores)
    floors = f"{MIN_GAIN:.0%} of a step, or for communication {MIN_GAIN + EXPOSED:.0%}"
    print(f"found {found} of the {needed} faults that gain at least {floors}")
    print(f"all those and nothing false in {sum(e.is_right for e in scores)} of {len(scores)} jobs")
    false_alarms = sum(bool(each.false_kinds) for each in healthy)
    require(
        {
            "97% of the faults found": found >= 0.97 * needed,
            "no false finding in 99% of healthy jobs": false_alarms <= 0.01 * len(healthy),
            "the steps counted in 97% of the jobs": np.mean([e.has_true_steps for e in scores])
            >= 0.97,
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=750)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--max-size", type=int, default=256, help="in ranks")
    stored = parser.add_mutually_exclusive_group()
    stored.add_argument("--keep", type=Path, help="write the records into this directory")
    stored.add_argument("--from", type=Path, dest="kept", help="score these, and simulate no job")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.jobs)

    if options.kept:
        present = [seed for seed in seeds if (options.kept / f"{seed}/truth.json").exists()]
        if not present:
            parser.error(f"{options.kept} has none of those seeds")
        scores = [score(options.kept / str(seed)) for seed in present]
    else:
        scores = []
        with tempfile.TemporaryDirectory() as scratch:
            writers = Writers(Path(scratch), "-O2")
            for seed in seeds:
                directory = (options.keep or Path(scratch)) / str(seed)
                record(seed, options.max_size, writers, directory)
                scores.append(score(directory))
                if not options.keep:
                    shutil.rmtree(directory)
    summarise(scores)


if __name__ == "__main__":
    main()
