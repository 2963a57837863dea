"""How well `report` recovers a delay and a clock offset that were put into real Gloo jobs.

Fails unless the delay and the step time without it are within 10%, and each offset is within its
stated error of under 1 ms. The offsets need time namespaces.
"""

import os
import subprocess
import sys
import tempfile
import time

import commlens
from commlens.analysis.stats.report import Report
from targets import require_in_median_run

OFFSETS_S = (0, 3, 7200)
STRAGGLER, DELAY_S, WORK_S, STEPS = 1, 0.05, 0.05, 40


def train(rank: int, directory: str, delay_s: float) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group(
        "gloo", f"file://{directory}/store", rank=rank, world_size=len(OFFSETS_S)
    )
    layers = torch.nn.Sequential(*(torch.nn.Linear(64 + n, 65 + n) for n in range(4)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.02)
    for _ in range(STEPS):
        time.sleep(WORK_S + delay_s * (rank == STRAGGLER))
        loss = model(torch.ones(8, 64)).sum()
        loss.backward()
        dist.all_reduce(loss.detach())
    del model  # DDP that outlives its Gloo group can deadlock in torch
    dist.destroy_process_group()


def run(delay_s: float) -> Report:
    with tempfile.TemporaryDirectory() as directory:
        env = os.environ | {
            "COMMLENS_DIR": directory,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        ranks = []
        for rank, offset_s in enumerate(OFFSETS_S):
            shifted = ["unshare", "-r", "--time", "--fork", "--monotonic", str(offset_s)]
            command = [*shifted, sys.executable, __file__, str(rank), directory, str(delay_s)]
            ranks.append(subprocess.Popen(command, env=env))
        if any([rank.wait() for rank in ranks]):  # noqa: C419 - all must end first
            sys.exit("a rank failed")
        return commlens.load(directory).report()


def compare() -> dict[str, bool]:
    slowed, balanced = run(DELAY_S), run(0)
    [straggler] = slowed.stragglers
    print(
        f"named: rank {straggler.rank} of the slowed job, {len(balanced.stragglers)} of the other"
    )
    met = straggler.rank == STRAGGLER and not balanced.stragglers
    for name, found_s, true_s in (
        ("delay", straggler.delay_s, STEPS * DELAY_S),
        ("step without it", straggler.expected_step_s, balanced.steps.mean_s),
    ):
        print(
            f"{name}: {found_s * 1e3:.1f} ms for {true_s * 1e3:.1f} ms, {found_s / true_s - 1:+.1%}"
        )
        met &= abs(found_s / true_s - 1) <= 0.1
    for name, report in (("slowed", slowed), ("balanced", balanced)):
        for clock in report.clocks:
            off_s = abs(clock.offset_s - OFFSETS_S[clock.rank])
            stated = f"stated {clock.error_s * 1e6:.0f} us"
            print(f"{name}, clock of rank {clock.rank}: off by {off_s * 1e6:.0f} us, {stated}")
            met &= off_s <= clock.error_s < 1e-3
    return {"the delay and the step within 10%, and clocks within their stated error": met}


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
    else:
        require_in_median_run(compare)
