"""`check` on a log of 1 GiB, beside grep. Fails unless it takes under 20 s and 300 MiB."""

import json
import sys
import tempfile
from pathlib import Path

from processes import measure

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.logs import timeout_lines
from targets import require_in_median_run

RANKS, SILENT = 1024, 517


def run() -> dict[str, bool]:
    chatter = "".join(
        f"{rank:>4}: [rank{rank}]: \x1b[32mINFO\x1b[0m step 1301 | loss 2.7183 | 41,210 tokens/s\n"
        f"{rank:>4}: node{rank // 8}:71:93 [0] NCCL INFO AllReduce: opCount 32c count 1024 "
        f"comm 0x55d0 [nranks={RANKS}] stream 0x55d1\n"
        for rank in range(RANKS)
    )
    with tempfile.TemporaryDirectory() as directory:
        with (path := Path(directory, "job.log")).open("w") as file:
            file.writelines([chatter] * (2**30 // len(chatter)))
            for rank in sorted(set(range(RANKS)) - {SILENT}):
                file.writelines(f"{rank:>4}: {line}\n" for line in timeout_lines(rank))
        ours = measure(sys.executable, "-m", "commlens", "check", "--json", path, status=1)
        grep = measure("grep", "-cE", "WorkNCCL|Timed out|Error: ", path)
    [finding] = json.loads(ours.output)["findings"]
    print(f"{ours.seconds:.1f} s, {ours.seconds / grep.seconds:.1f} times grep; {ours.mib:.0f} MiB")
    return {
        "the silent rank": finding["suspects"] == [SILENT],
        "20 s": ours.seconds < 20,
        "300 MiB": ours.mib < 300,
    }


if __name__ == "__main__":
    require_in_median_run(run)
