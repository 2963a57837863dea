"""Small training jobs. Each returns its weights and its events."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import commlens

STEPS = 3


def make_layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(2)))


def optimise(model, rank, backward):
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(rank)
    for _ in range(STEPS):
        optimizer.zero_grad()
        backward(torch.randn(8, 64))
        optimizer.step()
        commlens.step()
    local = [getattr(p, "to_local", lambda p=p: p)().detach() for p in model.parameters()]
    return [tensor.numpy().tobytes() for tensor in local], commlens.events()


def train_ddp(rank):
    model = nn.parallel.DistributedDataParallel(make_layers(), bucket_cap_mb=0.01)
    return optimise(model, rank, lambda batch: model(batch).square().mean().backward())


def train_fsdp(rank):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = make_layers()
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return optimise(model, rank, lambda batch: model(batch).square().mean().backward())


def train_pipeline(rank):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    layer = make_layers()[rank]
    stage = PipelineStage(layer, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    return optimise(
        layer, rank, lambda batch: schedule.step(target=batch) if rank else schedule.step(batch)
    )
