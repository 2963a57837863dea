"""Runs a `GpuJob` on the emulated GPU, with torch's own DDP, FSDP2, DTensor and pipelining.

Tensors are small, so that the hosts need little CPU. The GPU's time is in sleep kernels.
"""

import contextlib
import random
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from support import emulator, ranks
from support.drawn_gpu_jobs import LAYERS, SIZE, STUCK_S

WARM_UP = 3  # steps, in which NCCL connects, DDP rebuilds its buckets and DTensor fills its caches

_FOR_EVER_S = 600
# Ops move 72 KiB, since on real links a smaller one's time is all latency. The matrices are flat,
# because the emulator multiplies them on the CPU.
_WIDTH, _HIDDEN = 2304, SIZE
_ROWS = 2 * _HIDDEN
_BYTES = _ROWS * _WIDTH * 4  # of a microbatch's activations, and as many of a layer's weights
_OPTIMIZER_SHARE = 0.04  # of the compute


class Timing(NamedTuple):
    """What a job measured of its own steps after the warm-up."""

    step_s: float  # the mean, by CUDA events
    cpu_wait_share: float  # of that, for which the main thread was ready to run and had no CPU


def _cpu_wait_s():
    return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(context, values, run):
        context.run = run
        run("forward")
        return values.clone()

    @staticmethod
    def backward(context, gradients):
        context.run("backward")
        return gradients, None


class _Layer(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.up = nn.Linear(_WIDTH, _HIDDEN, bias=False)
        self.down = nn.Linear(_HIDDEN, _WIDTH, bias=False)
        self._run = run

    def forward(self, values):
        return values + self.down(_Kernels.apply(self.up(values), self._run))


class _Batches(torch.utils.data.IterableDataset):
    def __init__(self, rows, read):
        self._rows, self._read = rows, read

    def __iter__(self):
        while True:
            self._read()
            yield torch.zeros(self._rows, _WIDTH)


def _transfers(job, dimension):
    """About how many times in a step a link along that dimension carries `_BYTES`."""
    if dimension == "pp":
        return 2 * job.microbatches
    ring = 1 - 1 / job.mesh[dimension]  # what an all-gather moves; an all-reduce moves it twice
    if dimension == "tp":
        return 2 * ring * (2 * LAYERS - 1) * job.microbatches
    if dimension == "replicate":
        return 2 * ring * LAYERS / job.mesh.get("shard", 1)
    gathers = 1 if job.stages > 1 else 2 * job.microbatches
    return ring * LAYERS * (gathers + 1) / job.mesh.get("tp", 1)


def _set_links(job, rank):
    def bytes_per_ns(transfers, share):
        return transfers * _BYTES / (share * job.compute_s * 1e9)

    in_all = sum(_transfers(job, dimension) for dimension in job.mesh)
    emulator.set_link(bytes_per_ns(in_all, job.transfer_share))
    if job.fault == "slow_link" and rank in job.link:
        # The compute that such transfers can overlap, which the fault must outlast.
        overlaps = {"tp": 0, "pp": 1 / 2, "shard": 1, "replicate": 2 / 3 / job.microbatches}
        share = job.transfer_share + overlaps[job.link_dimension] + job.size
        rate = bytes_per_ns(_transfers(job, job.link_dimension), share)
        emulator.set_link(rate, gpu=sum(job.link) - rank)


class Trainer:
    """One rank of the job. If the job hangs, it creates `stuck_file` once it has."""

    def __init__(self, job, rank, stuck_file=None):
        self._job, self._stuck_file = job, stuck_file
        self._fault = job.fault if rank == job.rank else None
        self._random, self._step = random.Random(job.seed * SIZE + rank), 0
        emulator.set_slowness(job.slowness + job.size * (self._fault == "slow_gpu"))
        _set_links(job, rank)

        mesh = dist.init_device_mesh(
            "cuda", tuple(job.mesh.values()), mesh_dim_names=tuple(job.mesh)
        )
        replicas = [name for name in job.mesh if name in ("replicate", "shard")]
        self._loss_group = mesh.get_group(replicas[0]) if len(replicas) == 1 else None
        self._model = self._parallel_model(mesh, replicas)
        self._schedule = self._pipeline(mesh["pp"]) if job.stages > 1 else None
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.1)
        self._optimizer.register_step_pre_hook(lambda *_: self._kernel(_OPTIMIZER_SHARE))
        self._loads = 1 if self._schedule else job.microbatches
        batches = _Batches(_ROWS * job.microbatches // self._loads, self._read_batch)
        self._batches = iter(torch.utils.data.DataLoader(batches, batch_size=None))

    def train(self, after_step=lambda: None):
        ends = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for step in range(self._job.steps):
            self._step = step
            loss = self._run_schedule() if self._schedule else self._accumulate()
            self._optimizer.step()
            self._optimizer.zero_grad()
            self._log(loss, "after_optimizer")
            if self._job.sync == "synchronize":
                torch.cuda.synchronize()
            after_step()
            if step == WARM_UP - 1:
                ends[0].record()
                waited_s = _cpu_wait_s()
        ends[1].record()
        torch.cuda.synchronize()
        total_s = ends[0].elapsed_time(ends[1]) / 1e3
        return Timing(total_s / (self._job.steps - WARM_UP), (_cpu_wait_s() - waited_s) / total_s)

    def _parallel_model(self, mesh, replicas):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        model = nn.Sequential(*(_Layer(self._run_layer) for _ in range(LAYERS))).cuda()
        if "tp" in self._job.mesh:
            for layer in model:
                plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
                parallel.parallelize_module(layer, mesh["tp"], plan)
        if "shard" in replicas:
            for part in (*model, model):
                fully_shard(
                    part, mesh=mesh[tuple(replicas)], reshard_after_forward=self._job.stages == 1
                )
        elif replicas:
            return nn.parallel.DistributedDataParallel(
                model, process_group=mesh.get_group("replicate"), bucket_cap_mb=_BYTES / 2**20
            )
        return model

    def _pipeline(self, mesh):
        from torch.distributed import pipelining

        self._stage = pipelining.PipelineStage(
            self._model,
            mesh.get_local_rank(),
            mesh.size(),
            torch.device("cuda", torch.cuda.current_device()),
            group=mesh.get_group(),
        )
        schedule = getattr(pipelining, f"Schedule{self._job.schedule}")
        return schedule(self._stage, self._job.microbatches, loss_fn=nn.functional.mse_loss)

    def _accumulate(self):
        for left in reversed(range(self._job.microbatches)):
            with self._reducing_gradients(not left):
                loss = self._model(self._next_batch()).sum()
                self._log(loss.detach(), "after_forward")
                loss.backward()
            self._log(loss.detach(), "after_backward")
        return loss.detach()

    def _reducing_gradients(self, reduces):
        if hasattr(self._model, "set_requires_gradient_sync"):
            self._model.set_requires_gradient_sync(reduces)
        elif hasattr(self._model, "no_sync") and not reduces:
            return self._model.no_sync()
        return contextlib.nullcontext()

    def _run_schedule(self):
        batch, losses = self._next_batch(), []
        inputs = [batch] * self._stage.is_first
        self._schedule.step(*inputs, target=batch if self._stage.is_last else None, losses=losses)
        loss = losses[-1].detach() if losses else batch.sum()
        self._log(loss, "after_backward")
        return loss

    def _log(self, loss, place):
        if self._job.loss_reduced == place:
            dist.all_reduce(loss, group=self._loss_group)
        if self._job.sync == f"item_{place}":
            loss.item()

    def _next_batch(self):
        return next(self._batches).cuda(non_blocking=self._job.sync != "blocking_copy")

    def _read_batch(self):
        self._hang_if_due("data")
        if self._fault == "slow_loader":
            time.sleep(self._job.loader_delay_s / self._loads)

    def _run_layer(self, phase):
        self._hang_if_due(phase)
        passes = LAYERS * (self._job.microbatches + self._job.stages - 1)
        self._kernel((1 - _OPTIMIZER_SHARE) * (1 if phase == "forward" else 2) / 3 / passes)

    def _kernel(self, share):
        noise = self._random.lognormvariate(0, self._job.jitter)
        torch.cuda._sleep(int(share * self._job.compute_s * noise * 1e9))

    def _hang_if_due(self, phase):
        is_due = (self._step, phase) == (self._job.stuck_step, self._job.stuck_in)
        if not is_due or self._fault not in ("stuck_gpu", "stuck_host"):
            return
        reached = torch.cuda.Event()
        reached.record()
        threading.Thread(target=self._announce_hang, args=[reached]).start()
        if self._fault == "stuck_host":
            time.sleep(_FOR_EVER_S)
        else:
            torch.cuda._sleep(_FOR_EVER_S * 10**9)
        self._fault = None

    def _announce_hang(self, reached):
        reached.synchronize()
        self._stuck_file.touch()


@contextlib.contextmanager
def start_on_gpus(program, records, size=SIZE, **env):
    """As `ranks.start_job`, on NCCL with a GPU for each rank, and timed as `commlens run` does."""

    def joined(rank):
        torch.cuda.set_device(rank)
        ranks.join_world(rank, size, f"{scratch}/store", _FOR_EVER_S, "nccl")
        result = program(rank)
        emulator.settled()
        return result

    with tempfile.TemporaryDirectory() as scratch:
        env |= {"COMMLENS_DIR": records, "COMMLENS_DEVICE_TIMING": 1, "EMULATOR_DIR": scratch}
        env |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        with ranks.start_job(joined, size, env, join=False) as started:
            yield started


def record(job, records):
    """Runs a job that ends, and gives the mean `Timing` of its ranks."""
    with start_on_gpus(
        lambda rank: Trainer(job, rank).train(), records, CUDA_DEVICE_MAX_CONNECTIONS=job.queues
    ) as (_, results):
        return Timing(*map(statistics.mean, zip(*results(), strict=True)))


def record_hang(job, records):
    """Runs a job until it has hung, and copies its records as they are then."""
    with tempfile.TemporaryDirectory() as scratch:
        live, stuck_file = Path(scratch, "records"), Path(scratch, "stuck")
        with start_on_gpus(
            lambda rank: Trainer(job, rank, stuck_file).train(),
            live,
            CUDA_DEVICE_MAX_CONNECTIONS=job.queues,
        ) as (processes, results):
            try:
                ranks.wait_until(stuck_file.exists)
                time.sleep(2 * STUCK_S)
                shutil.copytree(live, records)
            except AssertionError:
                results()  # which raises what kept a rank from getting that far
                raise
            finally:
                for process in processes:
                    process.kill()
