"""Tells the hook what only Python knows. No collective is patched."""

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import tempfile
from typing import Any

import torch
import typing_extensions

from commlens.capture import (
    exits,
    gloo_workers,
    groups,
    nccl_plugin,
    optimizers,
    set_up,
    settings,
    threads,
    unseen,
)
from commlens.capture.builtin_wrapper import BuiltinWrapper
from commlens.errors import warn

NEWEST_TESTED_TORCH = (2, 16)

_STANDARD_LIBRARY = os.path.dirname(contextlib.__file__) + os.sep


def attach(extension: Any) -> None:
    _warn_of_newer_torch()
    watcher = groups.watch(extension)
    nccl_plugin.offer(extension)
    optimizers.watch(extension)
    unseen.watch(extension)
    _watch_backward(extension)
    _guard_profiler_stop(extension)
    exits.watch(extension, _plumbing())
    _settle_forked_workers(extension)
    atexit.register(gloo_workers.wait_until_idle)
    c10d_file = torch.distributed.distributed_c10d.__file__
    paths = map(os.fsencode, (_STANDARD_LIBRARY, c10d_file))
    extension.install([os.fsencode(path) for path in _plumbing()], *paths)
    threads.watch(extension)
    set_up.watch(extension, watcher)


def _warn_of_newer_torch() -> None:
    """Once for a job, and not once for each of its ranks."""
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if version > NEWEST_TESTED_TORCH and (settings.launcher_place() or (0,))[0] == 0:
        tested = ".".join(map(str, NEWEST_TESTED_TORCH))
        warn(
            f"torch {torch.__version__} is newer than any that this commlens was tested with "
            f"({tested}); `commlens doctor` checks that they work together"
        )


def _plumbing() -> list[str]:
    """How the paths begin of files that stand between the user's line and the op."""
    wrappers = ["contextlib.py", "functools.py", "warnings.py", "_py_warnings.py"]
    workers = ["threading.py", "concurrent/", "multiprocessing/"]
    return [
        os.path.dirname(torch.__file__) + os.sep,
        os.path.dirname(os.path.dirname(__file__)) + os.sep,
        typing_extensions.__file__,
        *(_STANDARD_LIBRARY + name for name in wrappers + workers),
        # Code that torch.compile generates.
        os.path.join(tempfile.gettempdir(), "torchinductor_"),
        *(
            os.path.abspath(path) + os.sep
            for path in [os.environ.get("TORCHINDUCTOR_CACHE_DIR")]
            if path
        ),
    ]


def _watch_backward(extension: Any) -> None:
    """Every backward pass goes through this object, also Megatron's, which skips `backward()`."""
    variable: Any = torch.autograd.Variable
    run_backward = extension.watched_backward(variable._execution_engine.run_backward)
    fields = {"run_backward": staticmethod(run_backward)}
    variable._execution_engine = type("Engine", (torch._C._ImperativeEngine,), fields)()


def _guard_profiler_stop(extension: Any) -> None:
    """Ending a span after its profiler has stopped would write to freed memory."""
    stop = torch.autograd._disable_profiler

    def stop_after_spans(*args: Any, **kwargs: Any) -> Any:
        extension.close_spans()
        try:
            return stop(*args, **kwargs)
        finally:
            extension.reopen_spans()

    wrapper = BuiltinWrapper(torch.autograd, stop, stop_after_spans)
    for module in (torch.autograd, torch.autograd.profiler):
        module._disable_profiler = wrapper  # type: ignore[attr-defined]


def _settle_forked_workers(extension: Any) -> None:
    """A forked worker runs no `atexit` function."""

    def register(_: object) -> None:
        multiprocessing.util.Finalize(None, stop_if_worker, exitpriority=-sys.maxsize)

    def stop_if_worker() -> None:
        if multiprocessing.parent_process() is not None:
            extension.stop_device_timing()

    register(None)
    multiprocessing.util.register_after_fork(extension, register)
