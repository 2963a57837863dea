"""Jobs whose budgets are known from their plans, and what-ifs with the jobs that they stand for."""

from collections import defaultdict
from dataclasses import replace

import torch
import torch.distributed as dist

from support.planned_jobs import WARM_UP, Plan

# Steps are long beside what torch itself takes on two cores, which no plan can know.
_LONG = {"steps": 9, "forward_s": 0.3, "backward_s": 0.6, "optimizer_s": 0.04}
_LATENCY_S = 50e-6  # the emulator's


def plans(device):
    every = {
        "ddp": Plan(data_s=0.008, forward_s=0.04, backward_s=0.08, optimizer_s=0.015),
        "straggler": Plan({"dp": 4}, forward_s=0.08, backward_s=0.16, late_s=0.06),
        "evaluation": Plan(steps=23, evaluates_every=5, forward_s=0.06, backward_s=0.12),
        "accumulation": Plan({"dp_shard": 2}, microbatches=2, data_s=0.03, **_LONG),
        "one_microbatch": Plan({"pp": 4}, steps=10, forward_s=0.04, backward_s=0.08),
        "hybrid": Plan({"pp": 2, "dp_shard": 2, "ep": 2}, microbatches=2, data_s=0.03, **_LONG),
        "interleaved": Plan({"pp": 2}, microbatches=2, chunks=2, **_LONG),
    }
    if device == "cuda":
        every["tensor_parallel"] = Plan({"tp": 2}, width=2048, bytes_per_s=1e7, **_LONG)
    return every


def planted_in(plan):
    """The seconds of each part that a plan fixes, by its name or by its name and group."""
    passes_s, ranks = plan.forward_s + plan.backward_s, plan.size
    parts = {
        "data": plan.data_s + plan.late_s / ranks,
        "forward": plan.forward_s,
        "backward": plan.backward_s,
        "optimizer": plan.optimizer_s,
        "bubble": passes_s * (plan.mesh.get("pp", 1) - 1) / plan.microbatches / plan.chunks,
        "between": 0,
    }
    if plan.late_s:
        parts["waiting"] = plan.late_s * (ranks - 1) / ranks
    if plan.evaluates_every:
        after = range(plan.evaluates_every, plan.steps, plan.evaluates_every)
        parts["between"] = 2 * plan.forward_s * len(after) / (plan.steps - WARM_UP)
    if plan.mesh.get("tp") == 2:
        # Two ranks move an array once to reduce it, after each pass but the first layer's last.
        one_s = plan.rows * plan.width * 4 / plan.bytes_per_s + _LATENCY_S
        parts["communication", "default"] = (2 * plan.layers - 1) * one_s
    return parts


def found_in(report):
    """The same keys."""
    parts = defaultdict(float)
    for each in report.budget:
        parts[each.part] += each.time_s
        parts[each.part, each.group] += each.time_s
    return parts


def what_ifs(device):
    """By name: the job, what is asked of its record, and the job with that change."""
    pipeline = Plan({"pp": 2}, 12, forward_s=0.1, backward_s=0.2, microbatches=2)
    loading = Plan(data_s=0.04, forward_s=0.06, backward_s=0.12, optimizer_s=0.02)
    halved = {"forward_s": 0.03, "backward_s": 0.06, "optimizer_s": 0.01}
    long, uneven = replace(pipeline, mesh={"pp": 4}), replace(pipeline, stage_work=(0.7, 1.3))
    every = {
        "compute": (loading, ["compute=2"], replace(loading, **halved)),
        "microbatches": (pipeline, ["microbatches=8"], replace(pipeline, microbatches=8)),
        "four_stages": (long, ["microbatches=8"], replace(long, microbatches=8)),
        "uneven_stages": (uneven, ["microbatches=8"], replace(uneven, microbatches=8)),
        "coarser": (replace(pipeline, microbatches=8), ["microbatches=2"], pipeline),
    }
    if device == "cpu":
        # Loopback has one speed, so half the bytes stand for twice the bandwidth.
        large = Plan(beside=_reducing(2**24))
        return every | {"bandwidth": (large, ["bandwidth=2"], Plan(beside=_reducing(2**23)))}
    mesh = Plan({"dp_shard": 2, "tp": 2}, 12, width=2048, forward_s=0.06, backward_s=0.12)
    mesh = replace(mesh, links={"tp": 3e6, "dp_shard": 3e5})
    both = replace(mesh, links={"tp": 12e6, "dp_shard": 12e5})
    overlapped = Plan({"dp_shard": 2}, layers=4, width=192, bytes_per_s=5e6)
    return every | {
        "bandwidth": (mesh, ["bandwidth=4"], both),
        "tp": (mesh, ["bandwidth:tp=4"], replace(mesh, links=mesh.links | {"tp": 12e6})),
        "dp_shard": (
            mesh,
            ["bandwidth:dp_shard=4"],
            replace(mesh, links=mesh.links | {"dp_shard": 12e5}),
        ),
        "overlapped": (overlapped, ["bandwidth=2"], replace(overlapped, bytes_per_s=1e7)),
        "together": (
            overlapped,
            ["bandwidth=2", "compute=0.5"],
            replace(overlapped, bytes_per_s=1e7, forward_s=0.06, backward_s=0.12, optimizer_s=0.02),
        ),
    }


def _reducing(count):
    def reduce(rank, trainer):
        values = torch.zeros(count)
        yield lambda step: dist.all_reduce(values)

    return reduce
