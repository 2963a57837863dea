"""Ordinary slow jobs on Gloo. None marks its steps, and each also runs without its cause.

They sleep where a real job computes, so that many ranks can share few cores.
"""

import gc
import random
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

STEPS = 20
WORK_S, DELAY_S = 0.08, 0.06


class Compute(torch.autograd.Function):
    """Takes a third of its time forward, and the rest backward."""

    @staticmethod
    def forward(context, tensor, seconds):
        context.seconds = seconds
        time.sleep(seconds / 3)
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(context.seconds * 2 / 3)
        return gradient, None


class Layers(nn.Module):
    """Of equal size. A pass through all of them takes `seconds`."""

    def __init__(self, count=4, width=64, seconds=WORK_S):
        super().__init__()
        self.width, self.seconds = width, seconds
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(count))

    def forward(self, tensor):
        for layer in self.layers:
            tensor = Compute.apply(layer(tensor), self.seconds / len(self.layers))
        return tensor


def train(before=None, after=None, *, layers=None, steps=STEPS, bucket_mb=0.015, stepping=True):
    """DDP, by default with a bucket for each layer. The callbacks get the step and the model."""
    model = DistributedDataParallel(layers or Layers(), bucket_cap_mb=bucket_mb)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(steps):
        if before:
            before(step, model)
        model(torch.ones(2, model.module.width)).sum().backward()
        if stepping:
            optimizer.step()
        optimizer.zero_grad()
        if after:
            after(step, model)


def slow_loader(rank, cause, **options):
    train(lambda *_: time.sleep(DELAY_S * (cause and rank == 1)), **options)


def long_start_up(rank, cause, broadcasts=290):
    for index in range(broadcasts):
        dist.broadcast(torch.ones(64 if index % 2 else 4096), 0)
    for _ in range(STEPS):
        time.sleep(WORK_S + DELAY_S * (cause and rank == 1))
        dist.all_reduce(torch.ones(1000))


def evaluate(step, model):
    if step % 5 == 4:
        with torch.no_grad():
            for _ in range(6):
                output = model.module(torch.ones(2, model.module.width))
                dist.all_gather([output.clone() for _ in range(dist.get_world_size())], output)


def evaluation(rank, cause, **options):
    slow_loader(rank, cause, after=evaluate, **options)


def checkpoint(rank, cause, **options):
    def save(step, _):
        if step % 10 == 9:
            time.sleep(0.4 * (cause and rank == 0))
            dist.barrier()

    train(after=save, layers=Layers(count=1, seconds=0.05), steps=41, **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, tensor):
        return Compute.apply(tensor, WORK_S) + self.down(self.up(tensor).relu())


def sharded_with_warm_up(rank, cause):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(Block(), Block())
    for block in model:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(STEPS):
        time.sleep(2 * DELAY_S * (cause and rank == 3) + 1.5 * (step == 1))
        model(torch.ones(4, 32)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def slow_host(rank, cause):
    train(layers=Layers(seconds=WORK_S * (1.5 if cause and rank >= 2 else 1)))


def heavy_last_stage(rank, cause):
    stages, microbatches, pass_s = dist.get_world_size(), 6, 0.03
    shares = [1] * (stages - 1) + [2]
    layers = Layers(1, seconds=pass_s * (shares[rank] if cause else sum(shares) / stages))
    stage = PipelineStage(layers, rank, stages, torch.device("cpu"))
    schedule = Schedule1F1B(stage, microbatches, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(layers.parameters(), lr=1e-3)
    batch = torch.ones(microbatches, layers.width)
    for _ in range(10):
        schedule.step(*[batch] * (rank == 0), target=batch if rank == stages - 1 else None)
        optimizer.step()
        optimizer.zero_grad()


def uneven_lengths(rank, cause):
    draws = random.Random(0)

    def draw(_, model):
        lengths = [draws.uniform(0.3, 1.7) for _ in range(dist.get_world_size())]
        model.module.seconds = WORK_S * (lengths[rank] if cause else sum(lengths) / len(lengths))

    train(draw, steps=30)


def moving_pauses(rank, cause):
    def pause(step, _):
        time.sleep(WORK_S * (cause and step % 8 == 2 * rank))

    train(pause, layers=Layers(count=1, seconds=WORK_S / 2), steps=41)


def collections(rank, cause):
    gc.disable()
    heap = [[] for _ in range(1_500_000)]

    def collect(step, _):
        if cause and step % 6 == 2 * rank:
            gc.collect()

    train(collect, layers=Layers(count=1, seconds=WORK_S / 2), steps=31)
    del heap


def accumulation(rank, cause, microbatches=4, steps=12, width=1400):
    """The gradients are large, and nothing overlaps their all-reduce."""
    model = DistributedDataParallel(Layers(count=1, width=width, seconds=0.02))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    samples = [torch.ones(1, width)] * (steps * microbatches)
    for index, sample in enumerate(torch.utils.data.DataLoader(samples, batch_size=None)):
        last = index % microbatches == microbatches - 1
        model.require_backward_grad_sync = cause or last  # what no_sync() sets
        model(sample).sum().backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()


def by_hand(reduce, steps=12):
    layers = Layers(count=1)
    optimizer = torch.optim.SGD(layers.parameters(), lr=1e-3)
    for _ in range(steps):
        reduce(lambda: layers(torch.ones(2, layers.width)).sum().backward())
        optimizer.step()


def tiny_ops(rank, cause):
    values = torch.zeros(1000, 1)

    def reduce(compute):
        compute()
        for value in values if cause else [values]:
            dist.all_reduce(value)

    by_hand(reduce)


def waiting_at_once(rank, cause):
    values = torch.zeros(2**24)

    def reduce(compute):
        work = dist.all_reduce(values, async_op=not cause)
        compute()
        if work:
            work.wait()

    by_hand(reduce)


class Case(NamedTuple):
    job: Callable[[int, bool], None]
    size: int
    steps: int
    kind: str
    ranks: tuple[int, ...]


CASES = {
    case.job.__name__: case
    for case in (
        Case(slow_loader, 2, STEPS, "rank", (1,)),
        Case(long_start_up, 2, STEPS, "rank", (1,)),
        Case(evaluation, 2, STEPS, "rank", (1,)),
        Case(checkpoint, 2, 41, "pause", (0,)),
        Case(sharded_with_warm_up, 4, STEPS, "rank", (3,)),
        Case(slow_host, 4, STEPS, "rank", (2, 3)),
        Case(heavy_last_stage, 3, 10, "stage", (2,)),
        Case(uneven_lengths, 4, 30, "imbalance", ()),
        Case(moving_pauses, 4, 41, "pause", ()),
        Case(collections, 3, 31, "pause", ()),
        Case(accumulation, 2, 12, "communication", ()),
        Case(tiny_ops, 2, 12, "communication", ()),
        Case(waiting_at_once, 2, 12, "communication", ()),
    )
}
