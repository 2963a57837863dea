"""`report` beside HolisticTraceAnalysis, each from its start to its answer, on the same traces.

The two take turns, and each figure is the median of the pairs' ratios, with their range. It fails
unless ours is 8 times as fast on real traces, and on made-up ones with as many rows as a short real
profile has. On long made-up ones it must be 10 times as fast, in a quarter of the memory.

HolisticTraceAnalysis gets a virtual environment of its own under $BUILD, which needs PyPI once.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import measure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import traces
from targets import require

REAL = Path(__file__).parents[2] / "shared/data/kineto/nanogpt-8-gpus"  # where the tests look too
RANKS, SHORT_STEPS, LONG_STEPS = 8, 9, 80  # a step has 3,000 rows on each rank
THEIR_PACKAGE = "HolisticTraceAnalysis==0.5.0"
# All that it imports. What it declares would also install JupyterLab.
THEIR_NEEDS = "networkx", "numpy", "pandas<3", "plotly", "psutil", "pydot", "pyyaml"
# Its nearest to our report: where time goes, how much is overlapped, and who is late.
THEIRS = """
import logging, sys, warnings
logging.disable(); warnings.simplefilter("ignore")
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
print(analysis.get_temporal_breakdown(visualize=False))
print(analysis.get_comm_comp_overlap(visualize=False))
try:
    print(analysis.get_potential_stragglers(visualize=False))
except ValueError as error:  # it knows only older NCCL's kernel names
    print("stragglers:", error)
"""


def their_python() -> Path:
    venv = Path(__file__).parents[1] / os.environ.get("BUILD", "build") / "hta"
    python = venv / "bin/python"
    if not (installed := venv / ".installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        for packages in (THEIR_NEEDS, ("--no-deps", THEIR_PACKAGE)):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        installed.touch()
    return python


def make_up(directory: Path, steps: int) -> Path:
    """With the kernel names of older NCCL, the only ones in which it looks for stragglers."""
    world = {"pg_name": "0", "pg_desc": "default_pg", "pg_size": RANKS}
    for rank in range(RANKS):
        rows = traces.training_rows(rank, range(steps), old=True, fillers=1000, size=RANKS)
        document = traces.trace(rows, rank, RANKS, groups=[world])
        traces.save(directory / f"rank-{rank}.json", document)
    return directory


def compare(name: str, directory: Path, pairs: int) -> tuple[float, float]:
    """Returns how many times as fast ours is, and in what share of the memory."""
    python, ours, theirs = their_python(), [], []
    for _ in range(pairs):
        ours.append(measure(sys.executable, "-m", "commlens", "report", "--json", directory))
        theirs.append(measure(python, "-c", THEIRS, directory))
    report = json.loads(ours[0].output)
    print(f"{name}\nstragglers: {[each['rank'] for each in report['stragglers']]}")
    print(f"hidden_share: {report['hidden_share']}\n{theirs[0].output}")
    for tool, costs in (("commlens", ours), ("HolisticTraceAnalysis", theirs)):
        seconds = statistics.median(each.seconds for each in costs)
        print(f"{tool:24}{seconds:7.1f} s{statistics.median(each.mib for each in costs):8,.0f} MiB")
    speeds = [other.seconds / own.seconds for own, other in zip(ours, theirs, strict=True)]
    memory = statistics.median(own.mib / other.mib for own, other in zip(ours, theirs, strict=True))
    speed, spread = statistics.median(speeds), f"{min(speeds):.1f} to {max(speeds):.1f}"
    print(f"{speed:.1f} times as fast ({spread}), in {memory:.0%} of the memory\n", flush=True)
    return speed, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, default=REAL, help="a directory of real ones")
    parser.add_argument("--pairs", type=int, default=5, help="of runs; the long traces get three")
    options = parser.parse_args()

    met = {}
    if options.traces == REAL and not REAL.exists():
        print("No real traces are measured: name a directory of them with --traces.\n")
    else:
        speed, memory = compare("real", options.traces, options.pairs)
        met = {"real: 8 times as fast": speed >= 8, "real: in less memory": memory < 1}
    with tempfile.TemporaryDirectory() as scratch:
        short, _ = compare("short", make_up(Path(scratch), SHORT_STEPS), options.pairs)
        long, memory = compare("long", make_up(Path(scratch), LONG_STEPS), min(options.pairs, 3))
    met["short: 8 times as fast"] = short >= 8
    met["long: 10 times as fast"] = long >= 10
    met["long: a quarter of the memory"] = memory <= 0.25
    require(met)


if __name__ == "__main__":
    main()
