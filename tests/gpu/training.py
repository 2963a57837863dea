"""Trains on two ranks, which may share a GPU, and leaves their records and traces in a directory.

Arguments: ddp, fsdp or hang; the backend; the directory. Rank 1 is late in every step.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.profiler import profile

import commlens

STEPS, PROFILED_STEPS, DELAY_S, HANG_S = 24, 4, 0.1, 5


def join(rank, backend, store):
    device = "cpu"
    if backend != "gloo":
        if torch.cuda.device_count() < 2:
            os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % torch.cuda.device_count())
        device = "cuda"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=2)
    return device


def wrapped(kind, device):
    torch.manual_seed(0)
    width = 1024 if device == "cuda" else 128
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(8))).to(device)
    batch = torch.randn(8 * width, width, device=device)
    if kind != "fsdp":
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=width**2 / 2**17), batch
    mesh = init_device_mesh(device, (2,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model, batch


def main(rank, kind, backend, directory, store):
    model, batch = wrapped(kind, join(rank, backend, store))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        time.sleep(DELAY_S * rank)
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    losses = [step() for _ in range(STEPS)]
    if kind == "hang":
        time.sleep(600 * rank)
        (directory / "hung").touch()
        step()
    with profile(record_shapes=True) as profiler:
        losses += [step() for _ in range(PROFILED_STEPS)]
    if commlens.is_enabled():
        profiler.export_chrome_trace(str(directory / f"traces/rank-{rank}.json.gz"))
    (directory / f"losses-{rank}.json").write_text(json.dumps(losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    kind, backend, directory = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    (directory / "traces").mkdir(parents=True)
    os.environ["COMMLENS_DIR"] = str(directory / "records")
    with tempfile.TemporaryDirectory() as place:
        arguments = kind, backend, directory, f"{place}/store"
        ranks = torch.multiprocessing.spawn(main, arguments, nprocs=2, join=False)
        while not ranks.join(timeout=0.5) and not (directory / "hung").exists():
            pass
        time.sleep(HANG_S * (kind == "hang"))
        for process in ranks.processes:
            process.kill()
