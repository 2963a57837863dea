"""FSDP2 over one axis of a mesh and tensor parallelism over the other, profiled for three steps.

torchrun --standalone --nproc-per-node 4 examples/fsdp_tensor_parallel.py runs/fsdp
commlens report runs/fsdp --by group
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import commlens

WIDTH = 256


def main(directory: str) -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential()
    for _ in range(3):
        block = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        model.append(fully_shard(block, mesh=mesh["dp"]))
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(mesh["dp"].get_local_rank())  # the ranks of one replica get the same batch

    with commlens.profile(directory, wait=1, warmup=1, active=3) as profile:
        for _ in range(6):
            with commlens.region("forward"):
                loss = model(torch.randn(32, WIDTH)).square().mean()
            with commlens.region("backward"):
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            profile.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
