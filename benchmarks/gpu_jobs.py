"""How often `report` and `check` are right about drawn jobs on the emulated GPU.

Run it under tests/emulator/with-emulator, with a CUDA build of torch, on an idle machine. `--from`
needs neither. tests/support/drawn_gpu_jobs.py says what is drawn, and what no record can show.

A slow job is right if its only slowdown has the true kind, the exact ranks and, for a rank, the
true cause first. A hung job is right if its only finding has the true kind, ranks and step. Each
slow job is run again with its fault fixed. That twin's step, by CUDA events, is what the report
should predict, and the twin is one more healthy job. Where fixing a fault gains less than the
report's floor, finding nothing is right too, and such jobs are counted.

Fails unless 95% of the jobs are right, every prediction is within 5% of the twin's step, and no
healthy job has a slowdown or a finding.
"""

import argparse
import dataclasses
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import drawn_gpu_jobs as drawn
from support.drawn_gpu_jobs import GpuJob, Verdict
from targets import require

MAX_ERROR = 0.05  # of the predicted step


class Score(NamedTuple):
    """How commlens did on one job and its twin."""

    job: GpuJob
    is_right: bool
    is_under_floor: bool = False
    error: float | None = None  # of the predicted step, where a twin's compares with it
    blamed: tuple[bool, ...] = ()  # for each healthy run among the two


def record(job: GpuJob, directory: Path) -> None:
    """Leaves the records in `job` and `twin`, and last of all the truth."""
    from support import gpu_training

    shutil.rmtree(directory, ignore_errors=True)
    truth = {"description": job.describe(), "verdicts": drawn.truth_of(job)}
    runs = {}
    if job.fault in drawn.HANGS:
        gpu_training.record_hang(job, directory / "job")
    else:
        runs = {"job": job, "twin": drawn.twin_of(job)} if job.fault else {"job": job}
    truth["timings"] = {
        name: gpu_training.record(each, directory / name)._asdict() for name, each in runs.items()
    }
    truth["job"] = dataclasses.asdict(job)
    (directory / "truth.json").write_text(json.dumps(truth, indent=2))


def score(directory: Path) -> Score:
    # Not at the top, since each rank imports this file before it has its settings.
    import commlens
    from commlens.analysis.whatif.significance import MIN_GAIN

    truth = json.loads((directory / "truth.json").read_text())
    job, run = GpuJob(**truth["job"]), commlens.load(directory / "job")
    true, timings = drawn.truth_of(job), truth["timings"]

    def miss(text: str) -> None:
        lines = [f"seed {job.seed}: {job.describe()}", text]
        lines += [
            f"the {name}'s step is {timing['step_s'] * 1e3:.1f} ms, and its hosts waited "
            f"{timing['cpu_wait_share']:.0%} of that for a CPU"
            for name, timing in timings.items()
        ]
        print(*lines, sep="\n    ", file=sys.stderr, flush=True)

    def is_blamed(name: str) -> bool:
        report = (run if name == "job" else commlens.load(directory / name)).report()
        if found := drawn.slowdowns_in(report) + drawn.hangs_in(report):
            miss(f"the {name} is healthy, but has {listed(found)}")
        return bool(found)

    if job.fault in drawn.HANGS:
        found = drawn.hangs_in(run.check(drawn.STUCK_S))
        if found != true:
            miss(f"true {listed(true)}, found {listed(found)}")
        return Score(job, found == true)
    twin = (is_blamed("twin"),) if job.fault else ()
    if not true:
        blamed = is_blamed("job")
        return Score(job, not blamed, blamed=(blamed, *twin))

    report, step_s, twin_s = run.report(), timings["job"]["step_s"], timings["twin"]["step_s"]
    found = drawn.slowdowns_in(report) + drawn.hangs_in(report)
    is_under_floor = 1 - twin_s / step_s < MIN_GAIN
    is_right = found == true or (is_under_floor and not found)
    if not is_right:
        miss(f"true {listed(true)}, found {listed(found)}")
    named = [each for each in report.slowdowns if (each.kind, each.ranks) == true[0][:2]]
    error = None
    if named and drawn.predicts_its_twin(job):
        expected_s = named[0].expected_step_s or 0
        if (error := abs(expected_s / twin_s - 1)) > MAX_ERROR:
            miss(f"predicted {expected_s * 1e3:.1f} ms")
    return Score(job, is_right, is_under_floor, error, twin)


def listed(verdicts: list[Verdict]) -> str:
    return ", ".join(str(tuple(each)) for each in verdicts) or "nothing"


def summarise(scores: list[Score]) -> None:
    for label_of in (lambda job: job.fault or "healthy", lambda job: job.layout):
        rows = defaultdict(list)
        for each in scores:
            rows[label_of(each.job)].append(each.is_right)
        for label, row in sorted(rows.items()):
            print(f"{label:12} right in {sum(row)} of {len(row)}")
        print()
    right = sum(each.is_right for each in scores)
    errors = [each.error for each in scores if each.error is not None]
    blamed = [run for each in scores for run in each.blamed]
    print(f"right in {right} of {len(scores)}")
    print(f"{sum(each.is_under_floor for each in scores)} faults gain less than the floor")
    print(f"{sum(blamed)} of {len(blamed)} healthy runs are blamed, twins included")
    if errors:
        print(
            f"{sum(error <= MAX_ERROR for error in errors)} of {len(errors)} predicted steps are "
            f"within {MAX_ERROR:.0%} of the twin's: off by {statistics.median(errors):.1%} at the "
            f"median, and {max(errors):.1%} at most"
        )
    require(
        {
            "95% of the jobs right": right >= 0.95 * len(scores),
            f"predictions within {MAX_ERROR:.0%}": max(errors, default=0) <= MAX_ERROR,
            "no healthy job blamed": not any(blamed),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    stored = parser.add_mutually_exclusive_group()
    stored.add_argument("--keep", type=Path, help="record into this directory")
    stored.add_argument(
        "--from", type=Path, dest="kept", help="score these records, and run no job"
    )
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    if not options.kept and "EMULATOR_DIR" not in os.environ:
        parser.error("jobs need the emulated GPU: start this with tests/emulator/with-emulator")

    with tempfile.TemporaryDirectory() as scratch:
        root = options.kept or options.keep or Path(scratch)
        seeds = range(options.first_seed, options.first_seed + options.jobs)
        if not options.kept:
            for seed in seeds:
                record(drawn.draw_job(seed), root / str(seed))
        present = [root / str(seed) for seed in seeds if (root / f"{seed}/truth.json").exists()]
        if not present:
            parser.error(f"{root} has none of those seeds")
        summarise([score(directory) for directory in present])


if __name__ == "__main__":
    main()
