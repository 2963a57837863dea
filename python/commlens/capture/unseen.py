"""Notes in the record which ways of communicating are in use that the hook can't see.

A note keeps the report from giving an all-clear, so where we can tell that a way is really used,
and not only available, we wait for that.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C import _distributed_c10d as native

from commlens.unseen import BARE_BACKEND, GRAPHS, SYMMETRIC_MEMORY, WAYS, bit_of

_BACKEND_OPS = (
    *("allreduce", "allreduce_coalesced", "allreduce_sparse", "reduce", "broadcast"),
    *("allgather", "allgather_coalesced", "_allgather_base", "all_gather_single"),
    *("all_gather_single_coalesced", "gather", "gather_single", "gather_into_tensor", "scatter"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    *("reduce_scatter_single_coalesced", "alltoall", "alltoall_base", "all_to_all_single"),
    *("send", "recv", "recv_anysource", "barrier", "monitored_barrier"),
)

Test = Callable[[Any, str], bool]
"""Says whether a call communicates, given its first argument and the name of the calling module."""


def watch(extension: Any) -> None:
    watcher = _ImportWatcher(extension)
    for name in list(sys.modules):
        watcher.find_spec(name)
    sys.meta_path.insert(0, watcher)
    # Python subclasses derive from Backend itself, and would take a wrapper there for an override.
    backends = [kind for kind in _bound_subclasses(native.Backend) if "Fake" not in kind.__name__]
    _CallWatcher(extension, BARE_BACKEND, _is_bare_call).wrap(backends, _BACKEND_OPS)
    _CallWatcher(extension, GRAPHS).wrap([torch.cuda.CUDAGraph], ["replay"])
    _CallWatcher(extension, SYMMETRIC_MEMORY).wrap([native._SymmetricMemory], ["rendezvous"])


def _bound_subclasses(base: type) -> list[type]:
    """The direct subclasses that torch defines."""
    kinds: list[type] = base.__subclasses__()
    return [kind for kind in kinds if kind.__module__.startswith("torch.")]


def _is_bare_call(backend: Any, caller: str) -> bool:
    """c10d's functions call a backend only if they were given one in place of a group."""
    is_the_jobs = not caller.startswith("torch.") or caller == "torch.distributed.distributed_c10d"
    return is_the_jobs and isinstance(backend, native.Backend) and backend.size() > 1


class _ImportWatcher:
    """An import finder that finds nothing, and notes the libraries that it is asked for.

    It goes by submodules, which are only looked for once their package has been found.
    """

    def __init__(self, extension: Any) -> None:
        self._extension = extension
        self._prefixes = tuple(prefix for prefixes in WAYS.values() for prefix in prefixes)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith(self._prefixes):
            for way, prefixes in WAYS.items():
                self._extension.note_unseen(bit_of(way) * name.startswith(prefixes))


class _CallWatcher:
    """Wraps methods until a call shows that `way` is in use. Later calls then cost nothing."""

    def __init__(self, extension: Any, way: str, communicates: Test = lambda *_: True) -> None:
        self._extension = extension
        self._way = way
        self._communicates = communicates
        self._wrapped: list[tuple[type, str, Any, Any]] = []

    def wrap(self, kinds: Iterable[type], names: Iterable[str]) -> None:
        for kind in kinds:
            for name in names:
                if hasattr(kind, name):
                    self._wrap(kind, name)

    def _wrap(self, kind: type, name: str) -> None:
        own, method = vars(kind).get(name), getattr(kind, name)

        @functools.wraps(method)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._wrapped and not torch.compiler.is_compiling():
                caller = sys._getframe().f_back
                module = str(caller.f_globals.get("__name__")) if caller else ""
                if self._communicates(args[0] if args else None, module):
                    self._note()
            return method(*args, **kwargs)

        wrapper = staticmethod(watched) if isinstance(own, staticmethod) else watched
        self._wrapped.append((kind, name, own, wrapper))
        setattr(kind, name, wrapper)

    def _note(self) -> None:
        self._extension.note_unseen(bit_of(self._way))
        wrapped, self._wrapped = self._wrapped, []
        for kind, name, own, wrapper in wrapped:
            if vars(kind).get(name) is not wrapper:  # the job has wrapped it in turn
                continue
            if own is None:
                delattr(kind, name)
            else:
                setattr(kind, name, own)
