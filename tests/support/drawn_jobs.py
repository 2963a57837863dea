"""Draws simulated jobs with none, one or two faults, and says what a report should find in them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from support.simulator import Job, Slow, simulate

NOTICEABLE = 0.1  # of a step


class Fault(NamedTuple):
    kind: str
    ranks: tuple[int, ...]
    mended: Job  # the same job with only this fault gone
    gain: float  # of that, as a share of the step


def draw_job(seed, max_size=256):
    """A third are healthy, a third have one fault, and a third have two of different kinds.

    A fault grows until mending it gains a tenth of the step. One can still hide behind another.
    """
    random = np.random.default_rng(seed)
    job = _draw_healthy(random, seed, max_size)
    makers = {}
    for index in random.permutation(len(_FAULTS)):
        made = _FAULTS[index](job, random)
        if made and made[0] not in makers and len(makers) < seed % 3:
            makers[made[0]] = made[1:]
    sizes = {kind: float(np.exp(random.uniform(np.log(0.15), np.log(0.8)))) for kind in makers}

    def built(without=None):
        changes = [make(sizes[kind], kind == without) for kind, (_, make) in makers.items()]
        return replace(job, **{name: value for each in changes for name, value in each.items()})

    for _ in range(6):
        slowed, step_s = built(), simulate(built()).step_s
        faults = [
            Fault(kind, ranks, built(kind), 1 - simulate(built(kind)).step_s / step_s)
            for kind, (ranks, _) in makers.items()
        ]
        weakest = min(faults, key=lambda fault: fault.gain, default=None)
        if weakest is None or weakest.gain >= NOTICEABLE:
            break
        sizes[weakest.kind] *= 1.5
    return slowed, faults


def is_right(slowdowns, faults):
    """Each noticeable fault is found with exactly its ranks, and nothing else is found."""
    found = sorted((each.kind, each.ranks) for each in slowdowns if each.kind != "communication")
    drawn = [(fault.kind, fault.ranks) for fault in faults]
    needed = [(fault.kind, fault.ranks) for fault in faults if fault.gain >= NOTICEABLE]
    return len(set(found)) == len(found) and set(needed) <= set(found) <= set(drawn)


def _draw_healthy(random, seed, max_size):
    size = 2 ** int(random.integers(2, max_size.bit_length()))
    tp = min(int(random.choice([1, 2, 4, 8])), size)
    pp = min(int(random.choice([1, 1, 2, 4, 8])), size // tp)
    steps_by, skewed = random.choice(["marks", "optimizer", "ops"]), random.random() < 0.5
    return Job(
        pp=pp,
        dp=size // tp // pp,
        tp=tp,
        experts=random.random() < 0.3,
        microbatches=1 if pp == 1 else int(random.choice([2, 4, 8])),
        layers=int(random.integers(1, 4)),
        steps=int(random.integers(15, 41)),
        compute_s=random.uniform(0.1, 1),
        jitter=random.uniform(0.005, 0.05),
        hiccups=random.choice([0, 0.002]),
        marks_steps=steps_by == "marks",
        optimizer=steps_by == "optimizer",
        ranks_per_host=min(8, size // 2),
        max_offset_s=100 * skewed,
        max_drift=50e-6 * skewed,
        seed=seed,
    )


# Each gives a kind, its ranks, and the job's fields for a size of the fault, or for it mended. It
# gives None for a job that can't have the fault, or in which the fault is one of another kind.


def _host(job, random):
    host = int(random.integers(job.size // job.ranks_per_host))
    return host, tuple(range(host * job.ranks_per_host, (host + 1) * job.ranks_per_host))


def _slow(job, ranks, *, spread):
    def fields(size, mended):
        return {
            "slow": ()
            if mended
            else tuple(Slow(r, size * job.compute_s, None, spread) for r in ranks)
        }

    return ("rank", ranks, fields) if 2 * len(ranks) <= job.dp * job.tp else None


def _slow_rank(job, random):
    return _slow(job, (int(random.integers(job.size)),), spread=random.random() < 0.5)


def _slow_host(job, random):
    return _slow(job, _host(job, random)[1], spread=True)


def _heavy_stage(job, random):
    stage, ranks = int(random.choice([job.pp - 1, random.integers(job.pp)])), job.dp * job.tp

    def fields(size, mended):
        work = 1 + 2 * size * (np.arange(job.pp) == stage)
        return {"stage_work": (work.mean(),) * job.pp if mended else tuple(work)}

    return job.pp > 1 and ("stage", tuple(range(stage * ranks, (stage + 1) * ranks)), fields)


def _uneven_lengths(job, random):
    return job.dp > 1 and (
        "imbalance",
        (),
        lambda size, mended: {"lengths": min(size / 2 + 0.1, 0.6), "evened": mended},
    )


def _pauses(job, random):
    steps = range(3, job.steps, int(random.integers(2, 5)))
    moving = random.random() < 0.5
    ranks = np.resize(random.permutation(job.size)[: None if moving else 1], len(steps)).tolist()

    def fields(size, mended):
        pause_s = (1 + 2 * size) * job.compute_s * (1 + (job.pp - 1) / job.microbatches) / 2
        pauses = (Slow(rank, pause_s, (step,)) for rank, step in zip(ranks, steps, strict=True))
        return {"pauses": () if mended else tuple(pauses)}

    return "pause", () if moving else (ranks[0],), fields


def _slow_link(job, **where):
    return lambda size, mended: (
        where | {"link_factor": 1 if mended else 1000 * size * job.compute_s}
    )


def _slow_group(job, random):
    first = int(random.integers(job.size // job.tp)) * job.tp
    ranks = tuple(range(first, first + job.tp))
    return 1 < job.tp <= job.ranks_per_host and (
        "link",
        ranks,
        _slow_link(job, slow_tp_group=first),
    )


def _slow_host_link(job, random):
    """With one stage all groups cross the link, and with a host a stage its ends look alike."""
    host, ranks = _host(job, random)
    told = job.pp > 1 and job.dp * job.tp > job.ranks_per_host
    return told and ("link", ranks, _slow_link(job, slow_link=host))


_FAULTS = (
    *(_slow_rank, _slow_host, _heavy_stage, _uneven_lengths),
    *(_pauses, _slow_group, _slow_host_link),
)
