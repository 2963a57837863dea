"""A pipeline with a stage on each rank, one of them slow.

commlens run -o runs/pipeline -- torchrun --standalone --nproc-per-node 3 examples/pipeline.py
commlens report runs/pipeline
commlens replay runs/pipeline --keep-gaps
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

WIDTH, STEPS, MICROBATCHES = 256, 12, 4
SLOW_STAGE, DELAY_S = 1, 0.02


def main() -> None:
    dist.init_process_group("gloo")
    rank, stages = dist.get_rank(), dist.get_world_size()
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
    if rank == SLOW_STAGE:
        layers.register_forward_hook(lambda *_: time.sleep(DELAY_S))
    stage = PipelineStage(layers, rank, stages, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)

    for _ in range(STEPS):
        batch = torch.randn(8 * MICROBATCHES, WIDTH)
        inputs = [batch] if rank == 0 else []
        schedule.step(*inputs, target=batch if rank == stages - 1 else None)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
