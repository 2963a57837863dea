"""Jobs of four ranks on the emulated GPU, in which one rank's host or GPU gets stuck."""

import contextlib
import datetime
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from support.hung_jobs import FOR_EVER_S, started
from support.ranks import wait_until

SIZE, STEPS, WIDTH = 4, 10, 128
MS = 1_000_000


def layers():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))).cuda()


def trained(model):
    return model.parameters(), lambda batch: model(batch).sum().backward()


def ddp(rank):
    return trained(nn.parallel.DistributedDataParallel(layers(), bucket_cap_mb=0.06))


def fsdp(rank, shape=(SIZE,), names=("shard",)):
    model, mesh = layers(), dist.init_device_mesh("cuda", shape, mesh_dim_names=names)
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return trained(model)


def hsdp(rank):
    return fsdp(rank, (2, 2), ("replicate", "shard"))


def tensor_parallel(rank):
    """Two replicas, each split over two GPUs."""
    mesh = dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))

    def compute(batch):
        for _ in range(2):
            work = dist.all_reduce(batch, group=mesh["tp"].get_group(), async_op=True)
            torch.cuda._sleep(MS)
            work.wait()
        dist.all_reduce(batch, group=mesh["dp"].get_group())

    return layers().parameters(), compute


def pipeline(rank):
    """Two microbatches go forward through four stages, and then back."""

    def exchange(op, tensor, peer):
        for work in (
            dist.batch_isend_irecv([dist.P2POp(op, tensor, peer)]) if 0 <= peer < SIZE else ()
        ):
            work.wait()

    def compute(batch):
        for direction in (1, 1, -1, -1):
            exchange(dist.irecv, batch, rank - direction)
            torch.cuda._sleep(MS)
            exchange(dist.isend, batch, rank + direction)

    return layers().parameters(), compute


class Fault(NamedTuple):
    where: str  # "host" or "gpu"
    rank: int
    step: int


def load_batch(until):
    """Even a batch that is there takes a moment, so the stuck line has been sampled before."""
    time.sleep(0.004)
    wait_until(until.exists, FOR_EVER_S)


def train(layout, faults, release, *, host_ahead=False):
    """A stuck host goes on once the file `release` exists, and a stuck GPU never does."""

    def program(rank):
        parameters, compute = layout(rank)
        optimizer, batch = torch.optim.SGD(parameters), torch.ones(2, WIDTH, device="cuda")
        for step in range(STEPS):
            load_batch(release if Fault("host", rank, step) in faults else release.parent)
            torch.cuda._sleep(MS * (1000 * FOR_EVER_S if Fault("gpu", rank, step) in faults else 1))
            compute(batch)
            optimizer.step()
            optimizer.zero_grad()
            if not host_ahead:
                batch[0, 0].item()
        dist.destroy_process_group()

    return program


@contextlib.contextmanager
def started_on_gpus(directory, program, backend="nccl", timeout_s=FOR_EVER_S, queues=8):
    """Yields once all ranks have run their first op."""
    meeting_place = Path(directory, ".store")

    def joined(rank):
        torch.cuda.set_device(rank)
        timeout = datetime.timedelta(seconds=timeout_s)
        dist.init_process_group(backend, f"file://{meeting_place}", timeout, SIZE, rank)
        dist.all_reduce(torch.ones(1, device="cuda"))
        torch.cuda.synchronize()
        Path(directory, f".joined-{rank}").touch()
        program(rank)

    env = {"COMMLENS_DEVICE_TIMING": 1, "CUDA_DEVICE_MAX_CONNECTIONS": queues}
    with started(directory, joined, SIZE, join=False, **env) as job:
        wait_until(lambda: len(list(Path(directory).glob(".joined-*"))) == SIZE)
        yield job
