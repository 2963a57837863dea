"""DDP on Gloo, with a layer that is unfrozen after DDP was built. It exits 0, with wrong weights.

commlens run -o runs/diverged -- torchrun --standalone --nproc-per-node 2 examples/unfrozen_layer.py
"""

import torch
import torch.distributed as dist
from torch import nn


def main() -> None:
    backbone, head = nn.Linear(32, 32).requires_grad_(False), nn.Linear(32, 1)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(backbone, head))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(20):
        if step == 8:
            backbone.requires_grad_(True)
        optimizer.zero_grad()
        model(torch.randn(4, 32)).square().mean().backward()
        optimizer.step()


dist.init_process_group("gloo")
main()
dist.destroy_process_group()
