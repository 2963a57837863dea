"""The emulated GPU of tests/emulator, from inside a rank."""

import ctypes
import os
import time
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from support import ranks
from support.ranks import wait_until

MS = 1_000_000
ALONE = {"EMULATOR_ALONE": 1}  # a rank's peers are never late, and need no process


class Counts(NamedTuple):
    """Those of the driver are commlens's own, but for its calls, which include the runtime's."""

    contexts: int  # a bit for each GPU
    driver_calls: int
    driver_events: int
    driver_streams: int
    driver_waits: int
    queries_by_main_thread: int
    broken_captures: int


class Entry(NamedTuple):
    """A sleep, one of NCCL's kernels or a stream's wait. A time that isn't planned yet is 0."""

    name: str
    stream: int
    launch_ns: int
    reached_ns: int
    start_ns: int
    end_ns: int


def is_present():
    return "EMULATOR_DIR" in os.environ


def require():
    if not is_present():
        pytest.skip("this needs the emulated GPU, on which `make test-nccl` runs it")


def _call(name, *arguments, result=None):
    function = getattr(ctypes.CDLL(None), f"emulator{name}")
    function.restype = result
    return function(*arguments)


def set_kernels(duration_ns=-1, *, held=False):
    """For the sleeps and NCCL's kernels that are launched from now on."""
    _call("SetKernels", ctypes.c_int64(duration_ns), ctypes.c_bool(held))


def set_slowness(factor):
    _call("SetSlowness", ctypes.c_double(factor))


def set_link(bytes_per_ns, gpu=-1):
    _call("SetLink", gpu, ctypes.c_double(bytes_per_ns))


def set_errors(*, fault=0, driver=0):
    _call("SetErrors", fault, driver)


def skip_a_channel(skips):
    _call("SkipAChannel", ctypes.c_bool(skips))


def counts():
    _call("Counts", fields := (ctypes.c_int64 * len(Counts._fields))())
    return Counts(*fields)


def entry(index):
    fields = (ctypes.c_int64 * 5)()
    name = _call("AccountEntry", ctypes.c_size_t(index), fields, result=ctypes.c_char_p)
    return Entry(name.decode(), *fields)


def account_size():
    return _call("AccountSize", result=ctypes.c_size_t)


def account():
    return [entry(index) for index in range(account_size())]


class Kernel:
    """The kernel that `launch` starts. It is stuck until `release`, then takes `duration_ns`."""

    def __init__(self, launch=None, duration_ns=MS):
        first = account_size()
        set_kernels(duration_ns, held=True)
        self.work = launch() if launch else torch.cuda._sleep(1)
        set_kernels()
        [self._index] = [n for n in range(first, account_size()) if entry(n).name != "wait"]

    def release(self, at_ns=0):
        _call("Release", ctypes.c_size_t(self._index), ctypes.c_int64(at_ns))

    def finish(self):
        self.release()
        wait_until(lambda: 0 < self.times[1] < time.monotonic_ns() - MS)

    @property
    def times(self):
        return entry(self._index)[-2:]


def join_alone(backend="nccl", rank=0, size=2, **options):
    dist.init_process_group(backend, store=dist.HashStore(), rank=rank, world_size=size, **options)


def run_alone(job, backend="nccl", env=None, **options):
    """Runs `job()` as rank 0 of two."""

    def joined(_):
        join_alone(backend)
        return job()

    return ranks.run_job(joined, 1, ALONE | (env or {}), join=False, **options)[0]


def optimizer_step():
    with torch.profiler.record_function("Optimizer.step#SGD.step"):
        pass


def ones(*shape, dtype=None):
    return torch.ones(*shape, dtype=dtype, device="cuda")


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
    tensors = ones(4), ones(8)
    with dist._coalescing_manager(device=tensors[0].device, async_ops=async_ops) as manager:
        for tensor in tensors:
            dist.reduce(tensor, 0, async_op=async_ops)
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
