"""How long `commlens report` takes on simulated runs of cluster scale, and in how much memory.

Each has a slow rank, and a clock for every 8 ranks. The peer is a bare Polars query on the same
events, already in memory, that only matches ops and takes quantiles of the wait. Fails unless the
slow rank is named and the limits below hold. It writes up to 6 GB under $TMPDIR.
"""

import argparse
import json
import resource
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

SLOW_RANK = 3
COMMON = {"slow": (Slow(SLOW_RANK, 0.15),), "max_offset_s": 100, "max_drift": 2e-5}
LONG = Job(pp=2, dp=8, tp=4, experts=True, microbatches=4, layers=8, steps=113, **COMMON)
RUNS = {  # the job, and how often its steps are repeated
    "small": (Job(**COMMON), 1),
    "10M": (LONG, 10),
    "100M": (LONG, 100),
    "wide": (Job(pp=8, dp=256, tp=8, steps=20, **COMMON), 1),
}
MOST_MIB = 1536


def bare_query_s(directory: Path) -> float:
    events = read_tables([directory]).events(["group_id", "seq", "op", "start_ns"])
    began_s = time.perf_counter()
    wait_ns = pl.col("start_ns").max().over("group_id", "seq") - pl.col("start_ns")
    events.with_columns(wait_ns=wait_ns).group_by("op").agg(pl.col("wait_ns").quantile(0.99))
    return time.perf_counter() - began_s


def try_run(name: str, writers: Writers, directory: Path) -> tuple[Cost, bool]:
    job, repeats = RUNS[name]
    if not directory.exists():
        write(simulate(job), writers, directory, repeats, limit_bytes=2**30)
    command = sys.executable, "-m", "commlens", "report", "--json", directory
    cost = min(
        (measure(*command) for _ in range(1 if repeats > 10 else 3)), key=lambda c: c.seconds
    )
    report = json.loads(cost.output)
    named = [straggler["rank"] for straggler in report["stragglers"]]
    print(
        f"{report['world_size']:6,} ranks {report['events']:12,} events {cost.seconds:6.1f} s "
        f"{cost.mib:5.0f} MiB; names {named}; unused {report['unused']}"
    )
    if name == "10M":
        print(f"{cost.seconds / bare_query_s(directory):.1f} x the bare query")
    return cost, named == [SLOW_RANK] and not report["unused"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--keep", type=Path, help="write the runs here, or use those that are")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    costs, met = {}, True
    with tempfile.TemporaryDirectory() as scratch:
        writers = Writers(Path(scratch), "-O2")
        for name in options.only:
            costs[name], right = try_run(name, writers, (options.keep or Path(scratch)) / name)
            met &= right and (name == "wide" or costs[name].mib <= MOST_MIB)
    limits_s = {"small": 1.0, "10M": 10.0}
    if "10M" in costs:
        limits_s["100M"] = 12 * costs["10M"].seconds
    if not met or any(costs[name].seconds > limits_s[name] for name in costs.keys() & limits_s):
        sys.exit("a target is missed")


if __name__ == "__main__":
    main()
