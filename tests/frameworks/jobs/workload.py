"""What the frameworks' jobs share: data that rank 1 is slow to load, and a tiny model.

Neither this file nor the jobs know of commlens.
"""

import os
import time

import torch
from torch import nn

STEPS, MICROBATCHES = 16, 2
SLOW_RANK, LOAD_S, FORWARD_S = 1, 0.05, 0.04
WIDTH = 32
MISTAKE = os.environ.get("MISTAKE")  # which a job then makes, on the line with that comment


class Samples(torch.utils.data.Dataset):
    def __init__(self, count, *, training=True):
        self.count, self.training = count, training

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.training and int(os.environ.get("RANK") or os.environ["LOCAL_RANK"]) == SLOW_RANK:
            time.sleep(LOAD_S * (MISTAKE is None))
        values = torch.full([WIDTH], index / self.count)
        return {"inputs": values, "labels": values.flip(0)}


def training_samples(ranks=2):
    """Enough for all steps, at one sample a microbatch."""
    return Samples(STEPS * MICROBATCHES * ranks)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential()
        for _ in range(3):
            up, down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
            self.blocks.append(nn.Sequential(up, nn.GELU(), down))

    def forward(self, inputs, labels):
        time.sleep(FORWARD_S)
        return {"loss": nn.functional.mse_loss(self.blocks(inputs), labels)}
