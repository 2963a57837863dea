"""DDP on Gloo, where one rank's shard has samples that are slow to decode.

commlens run -o runs/slow -- torchrun --standalone --nproc-per-node 2 examples/slow_loader.py
"""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

MENDED = "--mended" in sys.argv


class Images(Dataset):
    def __len__(self) -> int:
        return 160

    def __getitem__(self, _: int) -> torch.Tensor:
        return decode(large=dist.get_rank() == 1 and not MENDED)


def decode(*, large: bool) -> torch.Tensor:
    time.sleep(0.015 if large else 0)
    return torch.ones(256, 256)


def main() -> None:
    layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in DataLoader(Images(), batch_size=4):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


dist.init_process_group("gloo")
main()
dist.destroy_process_group()
