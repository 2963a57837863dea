"""The time and memory of each command, on simulated runs of cluster scale.

Each has a straggler, and a clock for every 8 ranks. `report`'s peer is a bare Polars query on the
same events, already in memory, that only matches ops and takes quantiles of the wait. It writes
7 GB under $TMPDIR.
"""

import argparse
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from commlens.readers.sources import read_tables
from processes import Cost, measure
from support.native import Writers
from support.simulator import Job, Slow, simulate, write
from targets import require

STRAGGLER = 3
COMMON = {"slow": (Slow(STRAGGLER, 0.15),), "max_offset_s": 100, "max_drift": 2e-5}
LONG = Job(pp=2, dp=8, tp=4, experts=True, microbatches=4, layers=8, steps=113, **COMMON)
RUNS = {  # the job, and how often its steps are repeated
    "small": (Job(**COMMON), 1),
    "2M": (LONG, 2),
    "10M": (LONG, 10),
    "20M": (LONG, 20),
    "100M": (LONG, 100),
    "wide": (Job(pp=8, dp=256, tp=8, steps=20, **COMMON), 1),
}
COMMLENS = sys.executable, "-m", "commlens"
BOUNDED_MIB = 500
REPORT_LIMITS = {
    "small": (1, 200),
    "10M": (10, 700),
    "100M": (120, 1536),
    "wide": (15, 1380),
}  # s, MiB
PLAN_OF_ONE_STEP = """
import sys
from commlens.readers.sources import read_tables
from commlens.workers import Threads
from commlens.workloads.plan import make_plan
make_plan(read_tables(sys.argv[1:], workers=Threads()), None, range(1, 2), reuse=True)
"""


def bare_query_s(directory: Path) -> float:
    events = read_tables([directory]).events(["group_id", "seq", "op", "start_ns"])
    began_s = time.perf_counter()
    wait_ns = pl.col("start_ns").max().over("group_id", "seq") - pl.col("start_ns")
    events.with_columns(wait_ns=wait_ns).group_by("op").agg(pl.col("wait_ns").quantile(0.99))
    return time.perf_counter() - began_s


def shown(what: str, cost: Cost) -> Cost:
    print(f"{what:32}{cost.seconds:7.1f} s{cost.mib:7,.0f} MiB", flush=True)
    return cost


def try_report(name: str, directory: Path) -> dict[str, bool]:
    costs = [
        measure(*COMMLENS, "report", "--json", directory) for _ in range(1 if name == "100M" else 3)
    ]
    seconds = statistics.median(each.seconds for each in costs)
    mib = statistics.median(each.mib for each in costs)
    median = shown(f"{name}: report", Cost(seconds, mib, costs[0].output))
    report, (most_s, most_mib) = json.loads(median.output), REPORT_LIMITS[name]
    named = [straggler["rank"] for straggler in report["stragglers"]]
    met = {
        f"{name}: the straggler": named == [STRAGGLER] and not report["unused"],
        f"{name}: report in {most_s} s": median.seconds <= most_s,
        f"{name}: report in {most_mib} MiB": median.mib <= most_mib,
    }
    if name == "10M":
        bare_s = statistics.median(bare_query_s(directory) for _ in range(3))
        print(f"{median.seconds / bare_s:.1f} times the bare query")
        met["4 times the bare query"] = median.seconds <= 4 * bare_s
    return met


def try_bounded(name: str, directory: Path) -> dict[str, bool]:
    commands = {"check": (*COMMLENS, "check")} if name in ("2M", "20M", "100M") else {}
    if name == "2M":
        commands["replay's plan for one step"] = sys.executable, "-c", PLAN_OF_ONE_STEP
    for form in ("jsonl", "parquet", "perfetto") * (name == "20M"):
        commands[f"export as {form}"] = (*COMMLENS, "export", "--format", form, "-o", os.devnull)
    costs = {
        what: shown(f"{name}: {what}", measure(*each, directory)) for what, each in commands.items()
    }
    return {
        f"{name}: {what} in {BOUNDED_MIB} MiB": each.mib < BOUNDED_MIB
        for what, each in costs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--keep", type=Path, help="write the runs here, or use those that are")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    met = {}
    with tempfile.TemporaryDirectory() as scratch:
        writers = Writers(Path(scratch), "-O2")
        for name in options.only:
            job, repeats = RUNS[name]
            if not (directory := (options.keep or Path(scratch)) / name).exists():
                write(simulate(job), writers, directory, repeats, limit_bytes=2**30)
            met |= try_report(name, directory) if name in REPORT_LIMITS else {}
            met |= try_bounded(name, directory)
    require(met)


if __name__ == "__main__":
    main()
