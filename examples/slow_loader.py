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
    return torch.ones(256)


class Network(nn.Linear):
    """It sleeps where a real model would wait for its GPU, so it needs no cores to spare."""

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(0.006)
        output = super().forward(batch)
        output.register_hook(lambda _: time.sleep(0.012))
        return output


def main() -> None:
    model = nn.parallel.DistributedDataParallel(Network(256, 256))
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in DataLoader(Images(), batch_size=4):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


dist.init_process_group("gloo")
main()
dist.destroy_process_group()
