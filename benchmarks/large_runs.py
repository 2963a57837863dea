"""The time and memory of each command, on simulated runs of cluster scale.

Each has a straggler, and a clock for every 8 ranks. `report`'s peer is a bare Polars query on the
same events, already in memory, that only matches ops and takes quantiles of the wait. The two take
turns. A figure is the median of three runs, with their range. It writes 8 GB under $TMPDIR.

| run | target |
|---|---|
| 10M | `report` in 3 times the bare query |
| wide, of 16,384 ranks | `report` in 15 s and 1.5 GiB |
| shapes: 4 ranks, each with 30,000 ops of distinct shapes | `check` in 2 s and 250 MiB |
| running: 10M, whose ranks are still alive | each command within the memory of a finished run |
"""

import argparse
import dataclasses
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
from support.native import Writers, on_this_host
from support.simulator import Job, Slow, ranks_of, simulate, write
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
    "wide": (15, 1536),
}  # s, MiB
BARE_QUERIES = 3
SHAPES, SHAPES_RANKS, SHAPES_LIMITS = 30_000, 4, (2, 250)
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


def with_range(values: list[float], digits: int) -> str:
    low, median, high = min(values), statistics.median(values), max(values)
    return f"{median:,.{digits}f}" + f" ({low:,.{digits}f} to {high:,.{digits}f})" * (low < high)


def shown(what: str, *costs: Cost) -> Cost:
    """Prints them, and returns their median."""
    seconds, mib = [each.seconds for each in costs], [each.mib for each in costs]
    print(f"{what:32}{with_range(seconds, 1)} s, {with_range(mib, 0)} MiB", flush=True)
    return Cost(statistics.median(seconds), statistics.median(mib), costs[0].output)


def names_the_straggler(output: str) -> bool:
    report = json.loads(output)
    return [each["rank"] for each in report["stragglers"]] == [STRAGGLER] and not report["unused"]


def try_report(name: str, directory: Path) -> dict[str, bool]:
    costs, ratios = [], []
    for _ in range(1 if name == "100M" else 3):
        costs.append(measure(*COMMLENS, "report", "--json", directory))
        if name == "10M":
            ratios.append(costs[-1].seconds / bare_query_s(directory))
    median, (most_s, most_mib) = shown(f"{name}: report", *costs), REPORT_LIMITS[name]
    met = {
        f"{name}: the straggler": names_the_straggler(median.output),
        f"{name}: report in {most_s} s": median.seconds <= most_s,
        f"{name}: report in {most_mib} MiB": median.mib <= most_mib,
    }
    if ratios:
        print(f"{with_range(ratios, 1)} times the bare query")
        met[f"{BARE_QUERIES} times the bare query"] = statistics.median(ratios) <= BARE_QUERIES
    return met


def write_shapes(writers: Writers, directory: Path) -> None:
    directory.mkdir()
    for rank in range(SHAPES_RANKS):
        identity = {"rank": rank, "world_size": SHAPES_RANKS, "limit_bytes": 2**26}
        with writers.open(directory, **identity) as writer:
            for seq in range(1, SHAPES + 1):
                writer.run(shape=(seq, 8), size_bytes=32 * seq, seq=seq, launch_ns=10_000 * seq)


def try_shapes(directory: Path) -> dict[str, bool]:
    costs = (measure(*COMMLENS, "check", "--json", directory) for _ in range(3))
    median, (most_s, most_mib) = shown("shapes: check", *costs), SHAPES_LIMITS
    return {
        "shapes: all events": json.loads(median.output)["events"] == SHAPES * SHAPES_RANKS,
        f"shapes: check in {most_s} s": median.seconds <= most_s,
        f"shapes: check in {most_mib} MiB": median.mib <= most_mib,
    }


def try_running(writers: Writers, directory: Path) -> dict[str, bool]:
    """The records name this process as theirs, so the kernel says that their ranks are alive."""
    job, repeats = RUNS["10M"]
    for rank in ranks_of(simulate(dataclasses.replace(job, max_offset_s=0, max_drift=0))):
        identity = rank.identity | on_this_host(alive=True) | {"limit_bytes": 2**30}
        writer = writers.open(directory, **identity)
        for step in range(repeats * job.steps):
            rank.write(writer, step)
        writer.close(exit_code=None)
    report, check, export = (
        shown(f"running: {command[0]}", measure(*COMMLENS, *command, directory))
        for command in (
            ("report", "--json"),
            ("check", "--json"),
            ("export", "--format", "parquet", "-o", os.devnull),
        )
    )
    return {
        "running: the ranks are alive": list(json.loads(check.output)["states"]) == ["running"],
        "running: the straggler": names_the_straggler(report.output),
        "running: report's memory": report.mib <= REPORT_LIMITS["10M"][1],
        f"running: the others in {BOUNDED_MIB} MiB": max(check.mib, export.mib) < BOUNDED_MIB,
    }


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
    names = [*RUNS, "shapes", "running"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--keep", type=Path, help="write the runs here, or use those that are")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

    met = {}
    with tempfile.TemporaryDirectory() as scratch:
        writers = Writers(Path(scratch), "-O2")
        for name in options.only:
            directory = (options.keep or Path(scratch)) / name
            if name == "running":  # which can't be kept, since its ranks end with this process
                met |= try_running(writers, Path(scratch) / name)
                continue
            if name == "shapes":
                if not directory.exists():
                    write_shapes(writers, directory)
                met |= try_shapes(directory)
                continue
            job, repeats = RUNS[name]
            if not directory.exists():
                write(simulate(job), writers, directory, repeats, limit_bytes=2**30)
            met |= try_report(name, directory) if name in REPORT_LIMITS else {}
            met |= try_bounded(name, directory)
    require(met)


if __name__ == "__main__":
    main()
