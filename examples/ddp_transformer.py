"""A small DDP transformer on Gloo, in which one rank is slow.

torchrun --standalone --nproc-per-node 4 examples/ddp_transformer.py
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

import commlens

STEPS = 20
PROFILED_STEPS = 3
SLOW_RANK = 2
DELAY_S = 0.05
VOCABULARY = 1000
WIDTH = 128


def make_model() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=4 * WIDTH, batch_first=True)
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH),
        nn.TransformerEncoder(layer, num_layers=2),
        nn.Linear(WIDTH, VOCABULARY),
    )


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if dist.get_rank() == SLOW_RANK:
        time.sleep(DELAY_S)  # a slow data loader, say
    tokens = torch.randint(VOCABULARY, (2, 17))
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with commlens.region("metrics"):
        dist.all_reduce(loss.detach(), dist.ReduceOp.SUM)


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(make_model(), bucket_cap_mb=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for _ in range(STEPS - PROFILED_STEPS):
        train_step(model, optimizer)
    if dist.get_rank() == 0:
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
            for _ in range(PROFILED_STEPS):
                train_step(model, optimizer)
        averages = profiler.key_averages(group_by_input_shape=True)
        print(averages.table(sort_by="cpu_time_total", row_limit=12, max_name_column_width=40))
    else:
        for _ in range(PROFILED_STEPS):
            train_step(model, optimizer)
    del model  # DDP that outlives its Gloo group can deadlock in torch
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
