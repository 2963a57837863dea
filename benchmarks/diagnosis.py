"""How long `commlens check` takes on 4,096 ranks' records, beside only reading their bytes.

Fails unless it names the ranks at fault, and no other, in under 10 s.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import fault_simulator as simulator
from support.native import Writers
from targets import require_in_median_run

SHAPE = (8, 64, 8)
FAULTS = {9: "hang", 1234: "kill", 2500: "stall", 4000: "reduce_op"}


def run() -> dict[str, bool]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150, help="before the faults; 6 or 7 ops each")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as build, tempfile.TemporaryDirectory() as directory:
        outcome = simulator.simulate(*SHAPE, FAULTS, faulty_step=options.steps)
        read_s = outcome.last_s + 60
        writers = Writers(Path(build), "-O2")
        simulator.write(outcome, writers, Path(directory), lambda _: read_s, max_offset_s=100)

        began_s = time.perf_counter()
        size_bytes = sum(len(path.read_bytes()) for path in Path(directory).iterdir())
        reading_s = time.perf_counter() - began_s
        command = [sys.executable, "-m", "commlens", "check", "--json", directory]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
        checking_s = time.perf_counter() - began_s - reading_s

    blamed = sorted(rank for finding in result["findings"] for rank in finding["ranks"])
    print(
        f"{result['world_size']:,} ranks, {result['events']:,} events, {size_bytes / 2**20:.0f} MiB"
    )
    print(f"check: {checking_s:.1f} s, {checking_s / reading_s:.0f} x reading the files")
    print(f"it blames {blamed}, and the faults are in {sorted(FAULTS)}")
    return {"exactly the ranks at fault": blamed == sorted(FAULTS), "10 s": checking_s < 10}


if __name__ == "__main__":
    require_in_median_run(run)
