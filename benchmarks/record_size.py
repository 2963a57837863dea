"""Bytes of record per op once a record is full. Fails above 64 for a repeating job."""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import commlens

OPS_PER_STEP = 10
LIMIT_BYTES = 64


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(COMMLENS_DIR=directory, COMMLENS_BUFFER_MB="4", GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

        def measure(job: str, *, new_shapes: bool) -> float:
            for index in range(150_000):
                dist.all_reduce(torch.empty(0, index if new_shapes else index % OPS_PER_STEP))
                if index % OPS_PER_STEP == 0:
                    commlens.step()
            [file] = Path(directory).iterdir()
            per_op = file.stat().st_size / len(commlens.load(file).events)
            print(f"{job:28}{per_op:6.1f} bytes an op")
            return per_op

        steady = measure(f"{OPS_PER_STEP} ops a step, repeating", new_shapes=False)
        measure("a new shape each time", new_shapes=True)
    if steady > LIMIT_BYTES:
        sys.exit(f"more than {LIMIT_BYTES} bytes an op")


if __name__ == "__main__":
    main()
