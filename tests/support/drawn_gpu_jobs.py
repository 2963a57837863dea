"""Draws training jobs for the emulated GPU, and says what commlens should find in them.

The truth follows from a job's shape alone. Three things can't be known from any record:

- A slow link in a job's only group has no other transfer to be compared with. It is
  `communication`, with no rank. Its prediction is for hidden transfers, and not for a fixed link.
- A slow rank that is alone in its pipeline stage has no peer, and is a `stage`. Its prediction is
  for stages that are evened out, so that is what the twin of such a slow GPU runs. A loader's work
  can't be shared out, and no twin matches that prediction.
- A loader that is hidden behind a host that runs ahead slows nothing, and nobody is to be named.

A healthy job's transfers take at most a tenth of its compute, which is less than the report calls
`communication`. So it rightly has no slowdown, but for the `bubble` of a pipeline with few
microbatches, which is no fault and is not counted.
"""

import math
import random
from dataclasses import dataclass, replace
from typing import NamedTuple

SIZE = 4  # ranks
LAYERS = 3  # on each rank
STUCK_S = 1  # a wait that counts as a hang, at several times the longest step

# The dimensions of each layout's device mesh, the outermost first.
MESHES = {
    "ddp": {"replicate": 4},
    "fsdp": {"shard": 4},
    "hsdp": {"replicate": 2, "shard": 2},
    "tp": {"tp": 4},
    "tp_fsdp": {"shard": 2, "tp": 2},
    "pp": {"pp": 4},
    "pp_ddp": {"pp": 2, "replicate": 2},
    "pp_fsdp": {"pp": 2, "shard": 2},
}
HANGS = {"stuck_gpu": "stalled", "stuck_host": "missing"}
FAULTS = ("slow_gpu", "slow_loader", "slow_link", *HANGS, None)

# Where a host waits for its GPU, and the share of a step for which the GPU then still has work
# queued when the host turns to its loader.
SYNCS = {
    None: 1,
    "blocking_copy": 1,
    "item_after_forward": 2 / 3,
    "item_after_backward": 0,
    "item_after_optimizer": 0,
    "synchronize": 0,
}


@dataclass(frozen=True)
class GpuJob:
    """A job on four ranks, with at most one fault. support/gpu_training.py runs it."""

    layout: str = "ddp"
    sync: str | None = None
    loss_reduced: str | None = None  # after_forward, after_backward or after_optimizer
    microbatches: int = 1  # of a pipeline, or else of gradient accumulation
    schedule: str = "1F1B"
    queues: int = 8
    steps: int = 16
    compute_s: float = 0.12  # a step, with its pipeline's bubble and without transfers
    transfer_share: float = 0.05  # of that, before any of it is overlapped
    jitter: float = 0.01  # of each kernel
    seed: int = 0

    fault: str | None = None
    rank: int = 1
    size: float = 0.5  # what the fault adds, as a share of `compute_s`, beyond what can be hidden
    hidden: bool = False  # the slow loader still keeps ahead of the GPU
    link_dimension: str | None = None  # the slow link is from `rank` to its neighbour along this
    stuck_step: int = 8
    stuck_in: str = "forward"  # or backward, or for a host data
    slowness: float = 1  # of every GPU

    @property
    def mesh(self):
        return MESHES[self.layout]

    @property
    def stages(self):
        return self.mesh.get("pp", 1)

    @property
    def link(self):
        """The two ranks at the ends of the slow link."""
        is_inner = self.link_dimension == list(self.mesh)[-1]
        stride, length = 1 if is_inner else 2, self.mesh[self.link_dimension]
        is_last = self.rank // stride % length == length - 1
        return (self.rank - stride, self.rank) if is_last else (self.rank, self.rank + stride)

    @property
    def loader_delay_s(self):
        """In each step. In a pipeline a loader can also hide in the bubble."""
        slack = 1 if self.stages > 1 else SYNCS[self.sync]
        return self.compute_s * (self.size / 2 if self.hidden else slack + self.size)

    def describe(self):
        parts = [self.layout, f"sync={self.sync}", f"loss_reduced={self.loss_reduced}"]
        parts += [f"{self.microbatches} microbatches"] * (self.microbatches > 1)
        parts += [self.schedule] * (self.stages > 1) + ["one queue"] * (self.queues == 1)
        if self.fault in HANGS:
            fault = f"{self.fault} on rank {self.rank} in {self.stuck_in} of step {self.stuck_step}"
        elif self.fault == "slow_link":
            fault = f"slow_link {self.link} along {self.link_dimension}, size {self.size:.2f}"
        elif self.fault:
            fault = (
                f"{'hidden ' * self.hidden}{self.fault} on rank {self.rank}, size {self.size:.2f}"
            )
        else:
            fault = "healthy"
        return f"{fault}; {', '.join(parts)}"


class Verdict(NamedTuple):
    """A slowdown with its first cause, or a hang with its step."""

    kind: str
    ranks: tuple[int, ...]
    detail: str | int | None = None


def draw_job(seed):
    """The seeds take the faults in turn, and all else is drawn."""
    draw = random.Random(seed)
    family = draw.choice(
        [["ddp"], ["fsdp"], ["hsdp"], ["tp", "tp_fsdp"], ["pp", "pp", "pp_ddp", "pp_fsdp"]]
    )
    layout, fault = draw.choice(family), FAULTS[seed % len(FAULTS)]
    is_pipeline = "pp" in MESHES[layout]

    def places(names):
        """A schedule runs forward and backward in one call."""
        return [name for name in names if name and not (is_pipeline and "forward" in name)]

    sync = draw.choice(places(SYNCS)) if draw.random() < 0.6 else None
    reductions = places(["after_forward", "after_backward", "after_optimizer"])
    can_hide = fault == "slow_loader" and SYNCS[sync] == 1
    accumulates = not is_pipeline and draw.random() < 0.3
    # Four hosts must keep up on two cores, so a step that costs them more CPU is longer.
    length = 1 + (accumulates + layout.endswith("_fsdp")) / 2
    return GpuJob(
        layout=layout,
        sync=sync,
        loss_reduced=draw.choice(reductions) if draw.random() < 0.5 else None,
        microbatches=2 + MESHES[layout]["pp"] if is_pipeline else 1 + accumulates,
        # Under GPipe, DDP fails an assertion of torch's own when it rebuilds its buckets.
        schedule=draw.choice(["1F1B", "1F1B" if layout == "pp_ddp" else "GPipe"]),
        queues=1 if draw.random() < 0.2 else 8,
        steps=draw.randint(14, 20),
        compute_s=length * draw.uniform(0.09, 0.15),
        transfer_share=draw.uniform(0.02, 0.1),
        jitter=draw.uniform(0.005, 0.03),
        seed=seed,
        fault=fault,
        rank=draw.randrange(SIZE),
        size=math.exp(draw.uniform(math.log(0.15), math.log(0.8))),
        hidden=can_hide and draw.random() < 0.3,
        link_dimension=draw.choice(list(MESHES[layout])),
        stuck_step=draw.randint(3, 12),
        stuck_in=draw.choice(["forward", "backward", *["data"] * (fault == "stuck_host")]),
    )


def twin_of(job):
    """The same job with its fault fixed, or for a `stage` with the slow GPU's work shared out."""
    is_shared_out = job.fault == "slow_gpu" and job.stages == SIZE
    return replace(job, fault=None, hidden=False, slowness=1 + is_shared_out * job.size / SIZE)


def truth_of(job):
    """All that is wrong with the job: one verdict, or none."""
    if job.fault is None or job.hidden:
        return []
    if job.fault in HANGS:
        return [Verdict(HANGS[job.fault], (job.rank,), job.stuck_step)]
    if job.fault == "slow_link":
        has_peers = len(job.mesh) > 1 or job.stages > 1
        return [Verdict("link", job.link) if has_peers else Verdict("communication", ())]
    cause = "device" if job.fault == "slow_gpu" else "data"
    return [Verdict("stage" if job.stages == SIZE else "rank", (job.rank,), cause)]


def predicts_its_twin(job):
    """Whether the step that the right verdict predicts is that of `twin_of(job)`."""
    kinds = {verdict.kind for verdict in truth_of(job)}
    return bool(kinds & {"rank", "link"}) or (kinds == {"stage"} and job.fault == "slow_gpu")


def slowdowns_in(report):
    return [
        Verdict(each.kind, each.ranks, each.causes[0].cause if each.causes else None)
        for each in report.slowdowns
        if each.kind != "bubble"
    ]


def hangs_in(check):
    return [Verdict(each.kind, each.ranks, each.step) for each in check.findings]
