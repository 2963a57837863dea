"""For each row of the table of advice, a job that should get it, and how that follows it."""

import gc
import multiprocessing
import os
import threading
import time
import warnings
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from support.planned_jobs import Plan, compute

BOTH, GLOO, GPU = ("cpu", "cuda"), ("cpu",), ("cuda",)


class Advised(NamedTuple):
    plan: Plan
    followed: dict  # what changes in the plan
    kind: str
    ranks: tuple = ()
    devices: tuple = BOTH

    @property
    def twin(self):
        return replace(self.plan, **self.followed)


def collecting(rank, trainer, frozen=False):
    heap = [[] for _ in range(1_500_000)]
    if frozen:
        gc.freeze()
    yield lambda step: step % 6 == 3 * rank and gc.collect()
    del heap


def recompiling(rank, trainer, dynamic=False):
    @torch.compile(backend="eager", dynamic=dynamic)
    def score(values):
        for _ in range(150):
            values = values.sin() + 1
        return values

    yield lambda step: score(torch.ones(8 + step // 5))


def _spin(stop):
    while not stop.is_set():
        sum(range(1000))


def sharing_a_core(rank, trainer, moved=False):
    """Rank 1 needs a core for its compute, and another process spins on that one."""

    def work(step):
        until_s = time.thread_time() + 0.06
        while rank == 1 and time.thread_time() < until_s:
            sum(range(1000))
        time.sleep(0.06 * (rank != 1))

    if rank != 1:
        yield work
        return
    own, other, *_ = sorted(os.sched_getaffinity(0))
    context = multiprocessing.get_context("fork")
    neighbour = context.Process(target=_spin, args=[stop := context.Event()])
    neighbour.start()
    os.sched_setaffinity(0, [own])
    os.sched_setaffinity(neighbour.pid, [other if moved else own])
    yield work
    stop.set()
    neighbour.join()


def holding_the_gil(rank, trainer, in_process=False):
    """Each of the step's short calls gives the GIL up, and has to wait to get it back."""

    def launch(step):
        for _ in range(10):
            time.sleep(0.001)

    context = multiprocessing.get_context("fork")
    stop = context.Event() if in_process else threading.Event()
    helper = (context.Process if in_process else threading.Thread)(target=_spin, args=[stop])
    if rank != 1:
        stop.set()
    helper.start()
    yield launch
    stop.set()
    helper.join()


def sharing_weights(rank, trainer, tracked=True):
    """Each of these calls leaves a hook on a parameter, which every backward pass then runs."""
    warnings.simplefilter("ignore")

    def share(step):
        with torch.set_grad_enabled(tracked):
            for parameter in trainer.parameters * 10:
                dist.broadcast(parameter, 0)

    yield share


def reducing_one_by_one(rank, trainer, fused=False):
    values = torch.zeros(300, 1, device=trainer.device)

    def reduce(step):
        for value in [values] if fused else values:
            dist.all_reduce(value)

    yield reduce


def waiting_at_once(rank, trainer, overlapped=False):
    values = torch.zeros(2**24 if trainer.device.type == "cpu" else 2**17, device=trainer.device)

    def reduce(step):
        work = dist.all_reduce(values, async_op=overlapped)
        compute(0.1, trainer.device)
        if work:
            work.wait()

    yield reduce


def cases(device):
    """By the row's name. Gloo's transfers need large tensors, and the emulator's slow links."""
    heavy = {"width": 1400} if device == "cpu" else {"width": 192, "bytes_per_s": 1e7}
    quick = {"forward_s": 0.01, "backward_s": 0.02}
    pipeline = {"steps": 12, "forward_s": 0.06, "backward_s": 0.12}
    accumulating = {"steps": 12, "rows": 4, "microbatches": 4, "reduces_once": False}

    def beside(function, kind, ranks, devices, fix, **plan):
        followed = {"beside": partial(function, **fix)}
        return Advised(Plan(beside=function, **plan), followed, kind, ranks, devices)

    every = {
        "persistent_workers": Advised(
            Plan(steps=33, workers=1, worker_start_s=0.4, epoch_steps=6, **quick),
            {"persistent_workers": True},
            "overhead",
        ),
        "shared_num_workers": Advised(Plan(data_s=0.06), {"workers": 1}, "overhead"),
        "num_workers": Advised(Plan(late_s=0.06), {"workers": 1}, "rank", (1,)),
        "gc_freeze": beside(collecting, "pause", (), GLOO, {"frozen": True}, steps=33, **quick),
        "dynamic_shapes": beside(recompiling, "overhead", (), BOTH, {"dynamic": True}, steps=33),
        "own_cores": beside(sharing_a_core, "rank", (1,), GLOO, {"moved": True}, **quick),
        "process_for_thread": beside(holding_the_gil, "rank", (1,), GLOO, {"in_process": True}),
        "replace_gpu": Advised(Plan(slow_gpu=1.5), {"slow_gpu": 1}, "rank", (1,), GPU),
        "move_layers": Advised(
            Plan({"pp": 2}, microbatches=8, stage_work=(0.6, 1.4), **pipeline),
            {"stage_work": ()},
            "stage",
            (1,),
        ),
        "balance_router": Advised(
            Plan({"dp": 2, "ep": 2}, rows=20, hot_share=0.85), {"hot_share": 0.5}, "imbalance", (1,)
        ),
        "equal_batches": Advised(Plan({"dp": 4}, 40, lengths=0.7), {"lengths": 0}, "imbalance"),
        "replace_link": Advised(
            Plan({"dp_shard": 2, "tp": 2}, width=2048, links={(2, 3): 3e6}, **pipeline),
            {"links": {}},
            "link",
            (2, 3),
            GPU,
        ),
        "more_microbatches": Advised(Plan({"pp": 2}, **pipeline), {"microbatches": 8}, "bubble"),
        "interleave": Advised(
            Plan({"pp": 2}, rows=2, microbatches=2, **pipeline), {"chunks": 2}, "bubble"
        ),
        "no_grad": beside(
            sharing_weights,
            "overhead",
            (),
            GLOO,
            {"tracked": False},
            steps=120,
            microbatches=16,
            **quick,
        ),
        "broadcast_buffers": Advised(
            Plan(buffer_bytes=2**26 if device == "cpu" else 2**19, bytes_per_s=1e7),
            {"broadcast_buffers": False},
            "communication",
        ),
        "no_sync": Advised(Plan(**accumulating, **heavy), {"reduces_once": True}, "communication"),
        "set_requires_gradient_sync": Advised(
            Plan({"dp_shard": 2}, **accumulating, **heavy), {"reduces_once": True}, "communication"
        ),
        "reshard_after_forward": Advised(
            Plan({"dp_shard": 2}, layers=4, reshard_after_forward=True, **quick, **heavy),
            {"reshard_after_forward": False},
            "communication",
            devices=GPU,
        ),
        "compress_gradients": Advised(
            Plan(layers=4, **heavy), {"compresses": True}, "communication", devices=GPU
        ),
        "less_tensor_parallelism": Advised(
            Plan({"tp": 2}, width=2048, bytes_per_s=3e6, optimizer_s=0, **quick),
            {"mesh": {"dp": 2, "tp": 1}, "forward_s": 0.02, "backward_s": 0.04},
            "communication",
            devices=GPU,
        ),
        "one_call": beside(reducing_one_by_one, "communication", (), GLOO, {"fused": True}),
        "async_op": beside(
            waiting_at_once,
            "communication",
            (),
            BOTH,
            {"overlapped": True},
            bytes_per_s=1e7,
            **quick,
        ),
    }
    return {name: case for name, case in every.items() if device in case.devices}


def advised_in(report, name):
    """The slowdown that has this advice, and what following only that is said to gain."""
    for slowdown in report.slowdowns:
        if slowdown.advice_name == name:
            is_first = slowdown is report.slowdowns[0]
            return slowdown, slowdown.advice_gain_s if is_first else slowdown.cost_s
    return None, None
