"""Switches device timing on, and shows it what bypasses the dispatcher."""

import atexit
import functools
from typing import Any

import torch
from torch._C import _distributed_c10d as native

from commlens.capture import settings, stream_waits
from commlens.errors import warn


def configure(extension: Any) -> None:
    level = settings.device_timing()
    is_possible = level and torch.version.cuda and _prepare(extension)
    extension.set_device_timing(level if is_possible else settings.DeviceTiming.OFF)


@functools.cache
def _prepare(extension: Any) -> bool:
    try:
        extension.check_bindings(native.ProcessGroup(native.HashStore(), 0, 1))
    except TypeError:
        warn("NCCL is not timed: this compiler's ABI is not that of torch's Python bindings")
        return False
    extension.watch_gpu_syncs()
    _watch_batches(extension)
    _watch_shutdown(extension)
    stream_waits.watch(extension)
    for kind in (native.ProcessGroup, *_family(native.Backend)):
        if "abort" in vars(kind):
            _watch_abort(extension, kind)
    atexit.register(extension.stop_device_timing)
    return True


def _family(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(member for child in children for member in _family(child))]


# Each wrapper has its method's name. By that pybind11 knows not to take it for an override, which
# in a Python subclass would call itself for ever.


def _watch_abort(extension: Any, kind: Any) -> None:
    method = kind.abort

    @functools.wraps(method)
    def abort(self: Any, *args: Any, **kwargs: Any) -> Any:
        extension.declare_abort(self)
        return method(self, *args, **kwargs)

    kind.abort = abort


def _watch_shutdown(extension: Any) -> None:
    group: Any = native.ProcessGroup
    method = group.shutdown

    @functools.wraps(method)
    def shutdown(self: Any) -> None:
        try:
            method(self)
        finally:
            extension.declare_shutdown(self)

    group.shutdown = shutdown


def _watch_batches(extension: Any) -> None:
    group: Any = native.ProcessGroup
    start, end = group._start_coalescing, group._end_coalescing

    @functools.wraps(start)
    def _start_coalescing(self: Any, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        extension.begin_batch(self)

    @functools.wraps(end)
    def _end_coalescing(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            work = end(self, *args, **kwargs)
        except BaseException as error:
            extension.end_batch(None, str(error).encode(errors="replace"))
            raise
        return extension.end_batch(work, None)

    group._start_coalescing, group._end_coalescing = _start_coalescing, _end_coalescing
