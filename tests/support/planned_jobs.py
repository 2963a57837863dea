"""A training job whose step is planned part by part, for Gloo and for the emulated GPU.

It uses torch's own DataLoader, DDP, FSDP2, DTensor and pipelining. Its compute is sleeps, of the
host or of the GPU, and is in proportion to the rows that it is given.
"""

import contextlib
import math
import random
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn

from support import emulator, gpu_training, ranks

WARM_UP = 3  # steps


@dataclass(frozen=True)
class Plan:
    """Times are those of one rank in one step."""

    mesh: dict = field(default_factory=lambda: {"dp": 2})  # of pp, dp, dp_shard, ep and tp
    steps: int = 20
    rows: int = 16  # of a step's batch
    width: int = 16
    layers: int = 2  # on each rank
    forward_s: float = 0.03
    backward_s: float = 0.06
    optimizer_s: float = 0.01
    microbatches: int = 1  # of a pipeline, or else of gradient accumulation
    chunks: int = 1  # of a pipeline, on each rank
    stage_work: tuple = ()  # a factor by stage
    hot_share: float = 0.5  # of the tokens, which go to the second rank of each `ep` group
    lengths: float = 0  # by which a rank's work differs from step to step, as a share of it
    evaluates_every: int = 0  # steps, with two forward passes

    data_s: float = 0
    late_s: float = 0  # more of that, on rank 1
    workers: int = 0
    worker_start_s: float = 0
    persistent_workers: bool = False
    epoch_steps: int = 0

    reduces_once: bool = True  # in the last microbatch
    reshard_after_forward: bool = False
    compresses: bool = False
    buffer_bytes: int = 0
    broadcast_buffers: bool = True

    # These are for the emulator. A link's rate is by dimension, or by its two ranks.
    bytes_per_s: float = 1e10
    links: dict = field(default_factory=dict)
    slow_gpu: float = 1  # the slowness of rank 1's

    # It is given the rank and its trainer, and yields what to call with each step's number.
    beside: Callable | None = None

    @property
    def size(self):
        return math.prod(size for name, size in self.mesh.items() if name != "ep")


def compute(seconds, device):
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * 1e9))
    else:
        time.sleep(seconds)


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(context, values, forward_s, backward_s):
        context.backward_s = backward_s
        compute(forward_s * len(values), values.device)
        return values.clone()

    @staticmethod
    def backward(context, gradients):
        gradients = gradients + 0
        compute(context.backward_s * len(gradients), gradients.device)
        return gradients, None, None


class _Layer(nn.Module):
    def __init__(self, plan, trainer):
        super().__init__()
        hidden = plan.mesh.get("tp", plan.width)
        self.up = nn.Linear(plan.width, hidden, bias=False)
        self.down = nn.Linear(hidden, plan.width, bias=False) if "tp" in plan.mesh else None
        self._plan, self._trainer = plan, trainer

    def forward(self, values):
        from torch.distributed import _functional_collectives as collectives

        plan, trainer = self._plan, self._trainer
        # The sum makes the stream wait for a DTensor's all-reduce.
        values = self.down(self.up(values)) + 0 if self.down else self.up(values)
        share = trainer.work / plan.layers / plan.rows
        times_s = plan.forward_s * share, plan.backward_s * share
        if "ep" not in plan.mesh:
            return _Compute.apply(values, *times_s)
        group, hot = trainer.experts.get_group(), round(plan.hot_share * len(values))
        sent = [len(values) - hot, hot]
        received = [sent[trainer.experts.get_local_rank()]] * 2
        tokens = collectives.all_to_all_single_autograd(values, received, sent, group)
        tokens = _Compute.apply(collectives.wait_tensor(tokens), *times_s)
        return collectives.wait_tensor(
            collectives.all_to_all_single_autograd(tokens, sent, received, group)
        )


class _Batches(torch.utils.data.Dataset):
    def __init__(self, count, shape, seconds):
        self._count, self._shape, self._seconds = count, shape, seconds

    def __len__(self):
        return self._count

    def __getitem__(self, index):
        time.sleep(self._seconds)
        return torch.zeros(self._shape)


class Trainer:
    """One rank of the job."""

    def __init__(self, plan, rank, device):
        self._plan, self._rank, self.device, self.work = plan, rank, torch.device(device), 1
        sizes = {name: size for name, size in plan.mesh.items() if name != "ep"}
        self._mesh = dist.init_device_mesh(
            device, tuple(sizes.values()), mesh_dim_names=tuple(sizes)
        )
        if "ep" in plan.mesh:
            shape, names = (plan.size // 2, 2), ("experts", "ep")
            self.experts = dist.init_device_mesh(device, shape, mesh_dim_names=names)["ep"]
        if device == "cuda":
            self._set_up_emulator()
        self._parts = [self._part() for _ in range(plan.chunks)]
        self.parameters = [each for part in self._parts for each in part.parameters()]
        self._schedule = self._pipeline() if "pp" in plan.mesh else None
        self._optimizer = torch.optim.SGD(self.parameters, lr=0.01)
        self._optimizer.register_step_pre_hook(lambda *_: compute(plan.optimizer_s, self.device))

    def train(self):
        """Returns the mean step after the warm-up."""
        plan, draws = self._plan, random.Random(0)
        beside = plan.beside and contextlib.contextmanager(plan.beside)(self._rank, self)
        with beside or contextlib.nullcontext(lambda step: None) as in_each_step:
            for step, batch in zip(range(plan.steps), self._batches(), strict=False):
                lengths = [draws.uniform(-1, 1) * plan.lengths for _ in range(plan.size)]
                self.work = 1 + lengths[self._rank] - sum(lengths) / len(lengths)
                self.work *= plan.stage_work[self._rank] if plan.stage_work else 1
                in_each_step(step)
                batch = batch.to(self.device)
                self._run_schedule(batch) if self._schedule else self._accumulate(batch)
                self._optimizer.step()
                self._optimizer.zero_grad()
                torch.ones(1, device=self.device).item()  # as a job that logs its loss
                if step == WARM_UP - 1:
                    began_s = time.perf_counter()
                ended_s = time.perf_counter()
                if plan.evaluates_every and (step + 1) % plan.evaluates_every == 0:
                    self._evaluate(batch)
        return (ended_s - began_s) / (plan.steps - WARM_UP)

    def _set_up_emulator(self):
        plan = self._plan
        emulator.set_slowness(plan.slow_gpu if self._rank == 1 else 1)
        emulator.set_link(plan.bytes_per_s / 1e9)
        for link, bytes_per_s in plan.links.items():
            ends = self._mesh[link].mesh.tolist() if isinstance(link, str) else link
            for other in ends if self._rank in ends else ():
                emulator.set_link(bytes_per_s / 1e9, gpu=other)

    def _batches(self):
        plan = self._plan
        seconds = plan.data_s + plan.late_s * (self._rank == 1)
        loader = torch.utils.data.DataLoader(
            _Batches(plan.epoch_steps or plan.steps, (plan.rows, plan.width), seconds),
            batch_size=None,
            num_workers=plan.workers,
            worker_init_fn=lambda _: time.sleep(plan.worker_start_s),
            persistent_workers=plan.persistent_workers,
            multiprocessing_context="fork" if plan.workers else None,
        )
        while True:
            yield from loader

    def _part(self):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        plan, mesh = self._plan, self._mesh
        model = nn.Sequential(*(_Layer(plan, self) for _ in range(plan.layers // plan.chunks)))
        if plan.buffer_bytes:
            model.register_buffer("mask", torch.ones(plan.buffer_bytes // 4))
        model.to(self.device)
        if plan.mesh.get("tp", 1) > 1:
            for layer in model:
                styles = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
                parallel.parallelize_module(layer, mesh["tp"], styles)
        if "dp_shard" in plan.mesh:
            for each in (*model, model):
                fully_shard(
                    each, mesh=mesh["dp_shard"], reshard_after_forward=plan.reshard_after_forward
                )
        elif "dp" in plan.mesh:
            group = mesh.get_group("dp")
            options = {} if plan.broadcast_buffers else {"broadcast_buffers": False}
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            model = nn.parallel.DistributedDataParallel(model, process_group=group, **options)
            if plan.compresses:
                model.register_comm_hook(group, fp16_compress_hook)
        return model

    def _pipeline(self):
        from torch.distributed import pipelining

        plan, mesh = self._plan, self._mesh["pp"]
        self._place, count = mesh.get_local_rank(), mesh.size()
        device = torch.empty(0, device=self.device).device
        stages = [
            pipelining.PipelineStage(
                part, self._place + count * at, count * plan.chunks, device, group=mesh.get_group()
            )
            for at, part in enumerate(self._parts)
        ]
        options = {"n_microbatches": plan.microbatches, "loss_fn": nn.functional.mse_loss}
        if plan.chunks > 1:
            return pipelining.ScheduleInterleaved1F1B(stages, **options)
        if plan.microbatches < count:
            return pipelining.ScheduleGPipe(stages[0], **options)
        return pipelining.Schedule1F1B(stages[0], **options)

    def _run_schedule(self, batch):
        is_last = self._place == self._plan.mesh["pp"] - 1
        self._schedule.step(*[batch] * (self._place == 0), target=batch if is_last else None)

    def _accumulate(self, batch):
        [model], microbatches = self._parts, batch.chunk(self._plan.microbatches)
        for microbatch in microbatches:
            reduces = microbatch is microbatches[-1] or not self._plan.reduces_once
            if hasattr(model, "set_requires_gradient_sync"):
                model.set_requires_gradient_sync(reduces)
            skips = hasattr(model, "no_sync") and not reduces
            with model.no_sync() if skips else contextlib.nullcontext():
                model(microbatch).sum().backward()

    def _evaluate(self, batch):
        with torch.no_grad():
            for _ in range(2):
                loss = getattr(self._parts[0], "module", self._parts[0])(batch).sum()
                dist.all_reduce(loss)
                loss.item()


def record(plan, records, device):
    """Runs the job on "cpu" or "cuda", and returns its mean step by its own clock."""

    def program(rank):
        torch.set_num_threads(1)
        return Trainer(plan, rank, device).train()

    if device == "cpu":
        steps_s = ranks.run_job(program, plan.size, {"COMMLENS_DIR": records})
    else:
        with gpu_training.start_on_gpus(program, records, plan.size) as (_, results):
            steps_s = results()
    return sum(steps_s) / len(steps_s)
