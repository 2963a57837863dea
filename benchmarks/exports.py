"""The memory of an export for Perfetto, where a single rank has all the events.

The record is that of one rank of a simulated job, with 2 million events and with 20 million. Its
steps are marked, or told by its optimizer, or left to be inferred from its ops, since each way
needs something else of the whole rank. It fails unless every export stays under 500 MiB. It writes
up to 1.3 GB under $TMPDIR.
"""

import argparse
import dataclasses
import itertools
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from commlens.readers.sources import read_tables
from commlens.workers import InTurn
from processes import measure
from support.native import Writers
from support.simulator import Job, ranks_of, simulate
from targets import require

JOB = Job(pp=2, dp=2, tp=2, experts=True, microbatches=4, layers=8, steps=100)
STEPS = {
    "marked": {},
    "optimizer": {"marks_steps": False, "optimizer": True},
    "inferred": {"marks_steps": False},
}
MOST_MIB = 500


def write_one_rank(job: Job, events: int, writers: Writers, directory: Path) -> None:
    truth = simulate(job)
    rank = next(ranks_of(truth))
    per_step = sum(event["stage"] == 0 for event in truth.events) // job.steps
    with writers.open(directory, **(rank.identity | {"limit_bytes": 2**31})) as writer:
        for step in range(-(-events // per_step)):
            rank.write(writer, step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", nargs="+", type=int, default=[2, 20], help="of events")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    options = parser.parse_args()

    met = {}
    with tempfile.TemporaryDirectory() as build:
        writers = Writers(Path(build), "-O2")
        for millions, steps in itertools.product(options.millions, options.steps):
            with tempfile.TemporaryDirectory() as directory:
                job = dataclasses.replace(JOB, **STEPS[steps])
                write_one_rank(job, millions * 10**6, writers, Path(directory))
                events = read_tables([directory], workers=InTurn()).event_count
                export = "export", "--format", "perfetto", "-o", os.devnull, directory
                cost = measure(sys.executable, "-m", "commlens", *export)
            name = f"{events:,} events, {steps} steps"
            print(f"{name:40}{cost.seconds:7.1f} s{cost.mib:7,.0f} MiB", flush=True)
            met[f"{name}: under {MOST_MIB} MiB"] = cost.mib < MOST_MIB
    require(met)


if __name__ == "__main__":
    main()
