"""FSDP2 with tensor parallelism, on four ranks."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from workload import MICROBATCHES, Model, training_samples

dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
model, plan = Model(), {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
for block in model.blocks:
    fully_shard(parallel.parallelize_module(block, mesh["shard"], plan), mesh=mesh["replica"])
fully_shard(model, mesh=mesh["replica"])
optimizer = torch.optim.AdamW(model.parameters())
for count, batch in enumerate(torch.utils.data.DataLoader(training_samples(ranks=1)), 1):
    model(**batch)["loss"].backward()
    if count % MICROBATCHES == 0:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
