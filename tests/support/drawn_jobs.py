"""Draws simulated jobs with none, one or two faults, and says what a report should find in them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from support.simulator import Job, Slow, simulate

_OBVIOUS_GAIN = 0.1  # of a step, which a test can ask every report to find
# Pauses and uneven lengths are averaged over many steps and ranks, so an obvious one starts larger.
_OBVIOUS_FROM = {"imbalance": 0.2, "pause": 0.5}
# What a size is multiplied by, so that each kind's gains cover about the same range.
_SCALES = {"link": 0.3, "pause": 2}


class Fault(NamedTuple):
    """Something that slows a simulated job, under the kind and ranks that a report should give."""

    kind: str
    ranks: tuple[int, ...]
    fixed_step_s: float  # with only this fault gone
    gain: float  # of that, as a share of the step


def draw_job(seed, max_size=256):
    """A third are healthy, a third have one fault, and a third have two of different kinds.

    A fault grows until fixing it gains a tenth of the step. One can still hide behind another.
    """
    random = np.random.default_rng(seed)
    job, makers = _draw(random, seed, max_size)
    sizes = {kind: _log_uniform(random, 0.15, 0.8) for kind in makers}
    for _ in range(6):
        obvious = {kind: size + _OBVIOUS_FROM.get(kind, 0) for kind, size in sizes.items()}
        slowed, faults = _with_faults(job, makers, obvious)
        weakest = min(faults, key=lambda fault: fault.gain, default=None)
        if weakest is None or weakest.gain >= _OBVIOUS_GAIN:
            break
        sizes[weakest.kind] *= 1.5
    return slowed, faults


def is_right(slowdowns, faults):
    """For `draw_job`: each obvious fault is found with exactly its ranks, and no other is.

    Those jobs have no truth about `communication` and `bubble`, so those are left out.
    """
    of_faults = (each for each in slowdowns if each.kind not in ("communication", "bubble"))
    found = sorted((each.kind, each.ranks) for each in of_faults)
    drawn = [(fault.kind, fault.ranks) for fault in faults]
    needed = [(fault.kind, fault.ranks) for fault in faults if fault.gain >= _OBVIOUS_GAIN]
    return len(set(found)) == len(found) and set(needed) <= set(found) <= set(drawn)


def draw_job_of_any_severity(seed, max_size=256):
    """As `draw_job`, but a fault gains anything from nothing to half of the step.

    A quarter of the jobs also have a network that is slow everywhere. Every job's last fault is its
    `communication`: what it gains from instant transfers, beyond fixing a slow link.
    """
    random = np.random.default_rng(seed)
    job, makers = _draw(random, seed, max_size)
    sizes = {kind: _log_uniform(random, 0.01, 1) * _SCALES.get(kind, 1) for kind in makers}
    if random.random() < 0.25:
        job = replace(job, transfer_factor=1 + _log_uniform(random, 3, 300) * job.compute_s)
    slowed, faults = _with_faults(job, makers, sizes)

    step_s = simulate(slowed).step_s
    even_links_s = next((each.fixed_step_s for each in faults if each.kind == "link"), step_s)
    saved_s = even_links_s - simulate(replace(slowed, link_factor=1, transfer_factor=0)).step_s
    return slowed, [*faults, Fault("communication", (), step_s - saved_s, saved_s / step_s)]


def _log_uniform(random, low, high):
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def _draw(random, seed, max_size):
    """A healthy job, and for each kind of fault that it is to have, its ranks and its fields."""
    job, makers = _draw_healthy(random, seed, max_size), {}
    for index in random.permutation(len(_FAULTS)):
        made = _FAULTS[index](job, random)
        if made and made[0] not in makers and len(makers) < seed % 3:
            makers[made[0]] = made[1:]
    return job, makers


def _with_faults(job, makers, sizes):
    def built(without=None):
        changes = [make(sizes[kind], kind == without) for kind, (_, make) in makers.items()]
        return replace(job, **{name: value for each in changes for name, value in each.items()})

    step_s = simulate(built()).step_s
    fixed_s = {kind: simulate(built(kind)).step_s for kind in makers}
    return built(), [
        Fault(kind, ranks, fixed_s[kind], 1 - fixed_s[kind] / step_s)
        for kind, (ranks, _) in makers.items()
    ]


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


# Each gives a kind, its ranks, and the job's fields for a size of the fault, or for it fixed. It
# gives None for a job that can't have the fault, or in which the fault is one of another kind.


def _host(job, random):
    host = int(random.integers(job.size // job.ranks_per_host))
    return host, tuple(range(host * job.ranks_per_host, (host + 1) * job.ranks_per_host))


def _slow(job, ranks, *, spread):
    def fields(size, fixed):
        return {
            "slow": ()
            if fixed
            else tuple(Slow(r, size * job.compute_s, None, spread) for r in ranks)
        }

    return ("rank", ranks, fields) if 2 * len(ranks) <= job.dp * job.tp else None


def _slow_rank(job, random):
    return _slow(job, (int(random.integers(job.size)),), spread=random.random() < 0.5)


def _slow_host(job, random):
    return _slow(job, _host(job, random)[1], spread=True)


def _heavy_stage(job, random):
    stage, ranks = int(random.choice([job.pp - 1, random.integers(job.pp)])), job.dp * job.tp

    def fields(size, fixed):
        work = 1 + 2 * size * (np.arange(job.pp) == stage)
        return {"stage_work": (work.mean(),) * job.pp if fixed else tuple(work)}

    return job.pp > 1 and ("stage", tuple(range(stage * ranks, (stage + 1) * ranks)), fields)


def _uneven_lengths(job, random):
    return job.dp > 1 and (
        "imbalance",
        (),
        lambda size, fixed: {"lengths": min(size / 2, 0.6), "evened": fixed},
    )


def _pauses(job, random):
    steps = range(3, job.steps, int(random.integers(2, 5)))
    moving = random.random() < 0.5
    ranks = np.resize(random.permutation(job.size)[: None if moving else 1], len(steps)).tolist()

    def fields(size, fixed):
        pause_s = size * job.compute_s * (1 + (job.pp - 1) / job.microbatches)
        pauses = (Slow(rank, pause_s, (step,)) for rank, step in zip(ranks, steps, strict=True))
        return {"pauses": () if fixed else tuple(pauses)}

    return "pause", () if moving else (ranks[0],), fields


def _slow_link(job, **where):
    return lambda size, fixed: (
        where | {"link_factor": 1 if fixed else max(1000 * size * job.compute_s, 1)}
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
