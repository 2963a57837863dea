"""`check` on logs of 1 GiB, beside grep. Fails unless each takes under 20 s and 300 MiB.

One has the steps of a job that logs each op. The other has nothing but what NCCL prints as 16,384
ranks set up one communicator after the other, each with 16 channels.
"""

import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from processes import measure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.logs import nccl_debug_lines, timeout_lines
from targets import require_in_median_run

LOG_BYTES, SILENT, CHANNELS = 2**30, 517, 16


def steps(ranks: int) -> Iterator[str]:
    return itertools.repeat(
        "".join(
            f"{rank:>4}: [rank{rank}]: \x1b[32mINFO\x1b[0m step 1301 | loss 2.7183 | "
            "41,210 tokens/s\n"
            f"{rank:>4}: node{rank // 8}:71:93 [0] NCCL INFO AllReduce: opCount 32c count 1024 "
            f"comm 0x55d0 [nranks={ranks}] stream 0x55d1\n"
            for rank in range(ranks)
        )
    )


def set_ups(ranks: int) -> Iterator[str]:
    layout = {"hosts": ranks // 8, "gpus": 8, "rings": [range(ranks)] * CHANNELS}
    lines = [
        [f"{rank:>4}: {line}\n" for line in nccl_debug_lines(rank, **layout)]
        for rank in range(ranks)
    ]
    text = "".join(map("".join, itertools.zip_longest(*lines, fillvalue="")))
    for number in itertools.count():
        yield text.replace("comm 0x", f"comm 0x{number:x}").replace("Id 0x", f"Id 0x{number:x}")


def try_log(name: str, parts: Iterator[str], ranks: int) -> dict[str, bool]:
    with tempfile.TemporaryDirectory() as directory:
        with (path := Path(directory, "job.log")).open("w") as file:
            while file.tell() < LOG_BYTES:
                file.write(next(parts))
            for rank in sorted(set(range(ranks)) - {SILENT}):
                file.writelines(f"{rank:>4}: {line}\n" for line in timeout_lines(rank))
        ours = measure(sys.executable, "-m", "commlens", "check", "--json", path, status=1)
        grep = measure("grep", "-cE", "WorkNCCL|Timed out|Error: ", path)
    [finding] = json.loads(ours.output)["findings"]
    ratio = ours.seconds / grep.seconds
    print(f"{name}: {ours.seconds:.1f} s, {ratio:.1f} times grep; {ours.mib:.0f} MiB", flush=True)
    return {
        f"{name}: the silent rank": finding["suspects"] == [SILENT],
        f"{name}: 20 s": ours.seconds < 20,
        f"{name}: 300 MiB": ours.mib < 300,
    }


def run() -> dict[str, bool]:
    return try_log("steps", steps(1024), 1024) | try_log("set-up", set_ups(16_384), 16_384)


if __name__ == "__main__":
    require_in_median_run(run)
