"""The simulated GPU and NCCL of tests/simulation, from inside a rank."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from support.cli import ROOT
from support.ranks import wait_until

LIBRARY = Path(ROOT, os.environ.get("BUILD", "build"), "cpp/tests/cpp/libsimulated_torch.so")
MS = 1_000_000


class _Ops:
    """torch.ops.simulation, in a form that a job can be pickled with."""

    def __getattr__(self, name):
        return getattr(torch.ops.simulation, name)

    def __reduce__(self):
        return _Ops, ()


ops = _Ops()


class Counts(NamedTuple):
    violations: int
    events: int
    streams: int
    queries_by_main_thread: int
    intrusions: int
    destroyed_elsewhere: int


def require():
    if torch.version.cuda:
        pytest.skip("the simulated GPU needs a torch without CUDA")
    assert LIBRARY.exists(), "`make test` builds the simulated GPU"


def attach(group=None, backend="nccl"):
    """Gives a group a backend for `cuda` tensors, and returns the group's name."""
    torch.ops.load_library(LIBRARY)
    torch.cuda.get_device_capability = lambda device: (9, 0)  # dist.broadcast asks
    ops.set_one_queue(os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1")
    _give_events_a_gpu()
    name = (group or dist.group.WORLD).group_name
    ops.attach(name, backend)
    return name


def _give_events_a_gpu():
    """Without CUDA, the base of torch.cuda.Event is a placeholder in Python."""
    base = torch._C._CudaEventBase
    base.__new__ = lambda kind, **_: object.__new__(kind)
    base.__init__ = lambda self, **_: setattr(self, "slot", ops.new_slot())
    base.record = lambda self, stream: ops.record(self.slot, stream.stream_id)
    base.wait = lambda self, stream: ops.hold(stream.stream_id, self.slot)


class Stream(torch.Stream):
    """With torch.cuda's own ways of waiting."""

    wait_event, wait_stream = torch.cuda.Stream.wait_event, torch.cuda.Stream.wait_stream
    record_event = torch.cuda.Stream.record_event

    def __new__(cls, *, default=False):
        stream_id = 0 if default else ops.new_slot()
        return super().__new__(cls, stream_id=stream_id, device_index=0, device_type=1)

    @contextlib.contextmanager
    def current(self):
        before = ops.swap_stream(self.stream_id)
        yield
        ops.swap_stream(before)


def optimizer_step():
    with torch.profiler.record_function("Optimizer.step#SGD.step"):
        pass


def ones(*shape, dtype=None, ordinal=0):
    return ops.on_gpu(torch.ones(*shape, dtype=dtype), ordinal)


def counts():
    return Counts(*ops.counts())


class Kernel:
    """The kernel that `launch` starts. It is stuck until `finish`, and then takes `duration_ns`."""

    def __init__(self, launch=None, duration_ns=MS):
        ops.next_kernels(duration_ns, True)
        self.work = (launch or ops.compute)()
        ops.next_kernels(MS, False)
        self._index = ops.kernel_count() - 1

    def release(self, at_ns=0):
        ops.release(self._index, at_ns)

    def meet(self, store):
        """Lets it go when the same kernel has started on the other rank, as a collective does."""
        rank = dist.get_rank()
        store.set(f"{rank} {self._index}", str(ops.planned_start_ns(self._index)))
        self.release(int(store.get(f"{1 - rank} {self._index}")))

    def finish(self):
        self.release()
        wait_until(lambda: ops.end_ns(self._index))

    @property
    def times(self):
        return ops.start_ns(self._index), ops.end_ns(self._index)


def synchronize():
    Kernel(duration_ns=0).finish()
    for kernel in range(ops.kernel_count()):
        wait_until(lambda kernel=kernel: ops.end_ns(kernel))


def settled():
    """The events, once none is pending."""
    import commlens

    wait_until(lambda: all(event.status != "pending" for event in commlens.events()))
    return commlens.events()


def hang(launch=None):
    """Launches a kernel that never ends. Whoever reads the record next, even after a kill, finds
    it begun and all earlier ops ended."""
    import commlens

    settled()
    Kernel(launch)
    commlens.events()  # waits up to a second for the timer's thread


def all_reduce(**options):
    return dist.all_reduce(ones(4), **options)


def exchange():
    return dist.batch_isend_irecv([dist.P2POp(op, ones(4), 1) for op in (dist.isend, dist.irecv)])


def coalesced(async_ops):
    with dist._coalescing_manager(device=torch.device("cuda", 0), async_ops=async_ops) as manager:
        dist.broadcast(ones(4), 0, async_op=async_ops)
        dist.broadcast(ones(8), 0, async_op=async_ops)
    return manager.works


LAUNCHES = {
    "sync": all_reduce,
    "async": lambda: [all_reduce(async_op=True)],
    "send": lambda: dist.send(ones(4), 1),
    "irecv": lambda: [dist.irecv(ones(4), 1)],
    "batch": exchange,
    "coalesced": lambda: coalesced(False),
    "coalesced async": lambda: coalesced(True),
}
