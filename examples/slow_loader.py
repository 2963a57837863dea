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
    time.sleep(0.02 if large else 0.005)
    return torch.randn(256)


def main() -> None:
    model = nn.parallel.DistributedDataParallel(nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(Images(), batch_size=4):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


dist.init_process_group("gloo")
main()
dist.destroy_process_group()
