"""Rank 0 alone profiles, and its first profile ends while two ops are in flight.

Each returns our rows in that profile and in the next, during which the ops complete.
"""

import functools

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, schedule

OPTIONS = {"activities": [ProfilerActivity.CPU], "record_shapes": True}


def leave_out_stock_rows():
    """Gloo's own rows race with a profiler's stop and write to freed memory after it, which crashes
    a rank now and then, with or without commlens. They have the user's scope, and ours don't.
    """
    profiler = torch.autograd.profiler
    scopes = {torch._C._profiler.RecordScope.FUNCTION}
    profiler._enable_profiler = functools.partial(profiler._enable_profiler, scopes=scopes)


def _launch():
    return [dist.all_reduce(torch.ones(4), async_op=True), dist.irecv(torch.ones(4), 1)]


def _finish(works):
    dist.distributed_c10d._get_default_store().set("stopped", "")
    for work in works:
        work.wait()
    dist.barrier()


def _be_late():
    dist.distributed_c10d._get_default_store().wait(["stopped"])
    dist.all_reduce(torch.ones(4))
    dist.send(torch.ones(4), 0)
    dist.barrier()


def _rows(profiler):
    ours = [event for event in profiler.events() if event.name.startswith("commlens::")]
    return [(event.name, event.kwinputs["status"]) for event in ours]


def restarted(rank, **options):
    if rank == 1:
        return _be_late()
    with profile(**OPTIONS, **options) as first:
        works = _launch()
    with profile(**OPTIONS, **options) as second:
        _finish(works)
    return [_rows(first), _rows(second)]


def stepped(rank):
    if rank == 1:
        return _be_late()
    profiles = []
    cycles = schedule(wait=0, warmup=0, active=1, repeat=2)
    with profile(
        **OPTIONS, schedule=cycles, on_trace_ready=lambda p: profiles.append(_rows(p))
    ) as p:
        works = _launch()
        p.step()
        _finish(works)
    return profiles


def restarted_on_all_threads(rank):
    config = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    return restarted(rank, experimental_config=config)


RACES = [restarted, stepped, restarted_on_all_threads]
