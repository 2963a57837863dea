"""The memory of each command on made-up traces that have over a million ops in all.

The limits are those that large_runs.py has for finished records: 700 MiB for `report`, and 500 for
the others, with all their processes. Each process that reads holds one trace, so the commands are
given two cores. The traces are of an older NCCL, whose kernels name no group, since those need the
most comparing between ranks.
"""

import argparse
import gzip
import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from large_runs import BOUNDED_MIB, REPORT_LIMITS
from processes import measure
from support import traces
from targets import require

OPS_PER_STEP, STRAGGLER = 100, 1
COMMANDS = {
    "report": ("report", "--json"),
    "check": ("check", "--json"),
    "export as parquet": ("export", "--format", "parquet", "-o", os.devnull),
    "export as perfetto": ("export", "--format", "perfetto", "-o", os.devnull),
}


def write_traces(directory: Path, ranks: int, ops: int) -> None:
    """All ranks but the straggler have the same rows, which are compressed only once."""
    step_us = OPS_PER_STEP * traces.STEP_US
    marks = [
        traces.row(f"ProfilerStep#{step}", "user_annotation", step * step_us, step_us - 1)
        for step in range(ops // OPS_PER_STEP)
    ]
    rows = {}
    for rank in (0, STRAGGLER):
        own = traces.training_rows(rank, range(ops), old=True, size=ranks)
        own = [row for row in own if not row["name"].startswith("ProfilerStep#")]
        rows[rank == STRAGGLER] = gzip.compress(f"{json.dumps(marks + own)}}}".encode(), 1)
    for rank in range(ranks):
        head = json.dumps({"distributedInfo": {"rank": rank, "world_size": ranks}})[:-1]
        start = gzip.compress(f'{head}, "traceEvents": '.encode())
        (directory / f"rank-{rank}.json.gz").write_bytes(start + rows[rank == STRAGGLER])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=128)
    parser.add_argument("--ops", type=int, default=10_000, help="of each rank")
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    met = {}
    with tempfile.TemporaryDirectory() as directory:
        write_traces(Path(directory), options.ranks, options.ops)
        for name in options.only:
            cost = measure(sys.executable, "-m", "commlens", *COMMANDS[name], directory)
            print(f"{name:24}{cost.seconds:7.1f} s{cost.mib:7,.0f} MiB", flush=True)
            most_mib = REPORT_LIMITS["10M"][1] if name == "report" else BOUNDED_MIB
            met[f"{name} in {most_mib} MiB"] = cost.mib < most_mib
            if name == "report":
                named = [each["rank"] for each in json.loads(cost.output)["stragglers"]]
                met["the straggler"] = named == [STRAGGLER]
    require(met)


if __name__ == "__main__":
    main()
