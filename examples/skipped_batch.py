"""DDP on Gloo, which hangs because one rank skips a batch.

commlens run -- torchrun --standalone --nproc-per-node 3 examples/skipped_batch.py
"""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(16, 16))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(3):
    for step in range(10):
        if (dist.get_rank(), epoch, step) == (1, 2, 4):
            continue  # as after a batch that can't be read
        optimizer.zero_grad()
        model(torch.randn(4, 16)).square().mean().backward()
        optimizer.step()
    dist.barrier()
dist.destroy_process_group()
