"""`report` beside HolisticTraceAnalysis, each from its start to its answer, on the same traces.

On made-up traces it fails unless ours is 10 times as fast, in a quarter of the memory.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from processes import measure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import traces
from targets import require_in_median_run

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


def run() -> dict[str, bool]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="one that has HolisticTraceAnalysis")
    parser.add_argument(
        "--traces", type=Path, help="a directory of real ones; else they are made up"
    )
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--steps", type=int, default=80, help="of 3,000 events a rank")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        directory = options.traces or Path(scratch)
        world = {"pg_name": "0", "pg_desc": "default_pg", "pg_size": options.ranks}
        # With the kernel names of older NCCL, the only ones in which it looks for stragglers.
        for rank in range(0 if options.traces else options.ranks):
            rows = traces.training_rows(
                rank, range(options.steps), old=True, fillers=1000, size=options.ranks
            )
            document = traces.trace(rows, rank, options.ranks, groups=[world])
            traces.save(directory / f"rank-{rank}.json", document)
        ours = measure(sys.executable, "-m", "commlens", "report", "--json", directory)
        theirs = measure(options.python, "-c", THEIRS, directory)

    print(f"stragglers: {[each['rank'] for each in json.loads(ours.output)['stragglers']]}")
    print(f"hidden_share: {json.loads(ours.output)['hidden_share']}\n{theirs.output}")
    for name, cost in (("commlens", ours), ("HolisticTraceAnalysis", theirs)):
        print(f"{name:24}{cost.seconds:7.1f} s{cost.mib:8,.0f} MiB")
    speed, memory = theirs.seconds / ours.seconds, ours.mib / theirs.mib
    print(f"{speed:.1f} times as fast, in {memory:.0%} of the memory")
    if options.traces:  # which may be so small that starting Python is most of it
        return {"faster, in less memory": speed > 1 and memory < 1}
    return {"10 times as fast": speed >= 10, "a quarter of the memory": memory <= 0.25}


if __name__ == "__main__":
    require_in_median_run(run)
