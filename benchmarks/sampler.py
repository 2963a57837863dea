"""What the stack sampler takes of a core, and of the record in an hour.

The job trains a small transformer on one CPU rank, 40 frames deep, so that nearly every sample has
another stack than the last. Fails above 1% of a core, or 4 MiB in the first hour.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import commlens  # noqa: F401
from commlens.readers.records.file import read_image
from commlens.record.image import without_events
from commlens.record.samples import samples_of
from targets import require_in_median_run
from tiny_ops import at_depth


def sampler_cpu_s() -> float:
    tasks = Path("/proc/self/task").iterdir()
    [task] = (each for each in tasks if (each / "comm").read_text() == "commlens-sample\n")
    return int((task / "schedstat").read_text().split()[0]) / 1e9


def training() -> Callable[[], None]:
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoder(layer, 6))
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        model(torch.ones(2, 16, 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def run() -> dict[str, bool]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    options = parser.parse_args()
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(COMMLENS_DIR=directory, GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        step, half_s, sizes = training(), options.seconds / 2, []
        began_s, cpu_s = time.monotonic(), sampler_cpu_s()
        for _ in range(2):
            end_s = time.monotonic() + half_s
            while time.monotonic() < end_s:
                at_depth(40, step)
            image = read_image(next(Path(directory).iterdir()))
            sizes.append(len(without_events(image)))
        share = (sampler_cpu_s() - cpu_s) / (time.monotonic() - began_s)

    # New stacks only get rarer, so the second half's growth bounds that of the rest of the hour.
    hour_mib = (sizes[0] + (sizes[1] - sizes[0]) * (3600 / half_s - 1)) / 2**20
    rate = 1 / samples_of(image).period_s
    print(
        f"{rate:.0f} looks a second take {share:.2%} of a core, and {hour_mib:.2f} MiB in an hour"
    )
    return {"under 1% of a core": share < 0.01, "under 4 MiB an hour": hour_mib < 4}


if __name__ == "__main__":
    require_in_median_run(run)
