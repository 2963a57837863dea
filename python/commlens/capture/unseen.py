"""Notes in the record which ways of communicating are in use that the hook can't see.

A note keeps the report from giving an all-clear, so where we can tell that a way is really used,
and not only available, we wait for that.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C import _distributed_c10d as native

from commlens.unseen import BARE_BACKEND, GRAPHS, STORE, SYMMETRIC_MEMORY, WAYS, bit_of

_BACKEND_OPS = (
    *("allreduce", "allreduce_coalesced", "allreduce_sparse", "reduce", "broadcast"),
    *("allgather", "allgather_coalesced", "_allgather_base", "all_gather_single"),
    *("all_gather_single_coalesced", "gather", "gather_single", "gather_into_tensor", "scatter"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    *("reduce_scatter_single_coalesced", "alltoall", "alltoall_base", "all_to_all_single"),
    *("send", "recv", "recv_anysource", "barrier", "monitored_barrier"),
)
_STORE_WAITS = ("get", "wait", "multi_get", "queue_pop", "barrier")

_STORE_ROUNDS = 8
"""Set-up waits in a store between a few of its ops, as when it hands out an id for each group. A
thread that does so more often than this does it in its loop, and a job of ten steps shows that."""

Test = Callable[[Any, str], bool]
"""Says whether a call communicates, given its first argument and the name of the calling module."""


def watch(extension: Any) -> None:
    watcher = _ImportWatcher(extension)
    for name in list(sys.modules):
        watcher.find_spec(name)
    sys.meta_path.insert(0, watcher)
    # Python subclasses derive from Backend itself, and would take a wrapper there for an override.
    backends = [kind for kind in _bound_subclasses(native.Backend) if "Fake" not in kind.__name__]
    _CallWatcher(extension, BARE_BACKEND).wrap(backends, _BACKEND_OPS, _is_bare_call)
    stores = [native.TCPStore, native.FileStore, native.PrefixStore]
    _CallWatcher(extension, STORE).wrap(stores, _STORE_WAITS, _StoreWaits(extension).is_in_a_loop)
    _watch_graphs(extension)
    _CallWatcher(extension, SYMMETRIC_MEMORY).wrap([native._SymmetricMemory], ["rendezvous"])


def _bound_subclasses(base: type) -> list[type]:
    """The direct subclasses that torch defines."""
    kinds: list[type] = base.__subclasses__()
    return [kind for kind in kinds if kind.__module__.startswith("torch.")]


def _is_bare_call(backend: Any, caller: str) -> bool:
    """c10d's functions call a backend only if they were given one in place of a group."""
    is_the_jobs = not caller.startswith("torch.") or caller == "torch.distributed.distributed_c10d"
    return is_the_jobs and isinstance(backend, native.Backend) and backend.size() > 1


def _watch_graphs(extension: Any) -> None:
    """A replay counts, unless we saw the graph being captured and no op was launched meanwhile."""
    ops_before: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    without_ops: weakref.WeakSet[Any] = weakref.WeakSet()

    def begin(graph: Any, _: str) -> bool:
        without_ops.discard(graph)
        ops_before[graph] = extension.gpu_ops_launched()
        return False

    def end(graph: Any, _: str) -> bool:
        if ops_before.pop(graph, None) == extension.gpu_ops_launched():
            without_ops.add(graph)
        return False

    watcher, graphs = _CallWatcher(extension, GRAPHS), [torch.cuda.CUDAGraph]
    watcher.wrap(graphs, ["capture_begin"], begin)
    watcher.wrap(graphs, ["capture_end"], end)
    watcher.wrap(graphs, ["replay"], lambda graph, _: graph not in without_ops)


class _StoreWaits(threading.local):
    """Counts, for each thread, the gaps between its ops in which the job's code waited in a store.

    A thread that launches no ops, such as a heartbeat's, has no such gaps.
    """

    def __init__(self, extension: Any) -> None:
        self._extension = extension
        self._activity = 0
        self._rounds = 0

    def is_in_a_loop(self, _: Any, caller: str) -> bool:
        # The functions of torchelastic's module are there for jobs to call.
        if caller.startswith("torch.") and caller != "torch.distributed.elastic.utils.store":
            return False
        activity: int = self._extension.thread_activity()
        self._rounds += activity != self._activity
        self._activity = activity
        return self._rounds > _STORE_ROUNDS


def _calling_module() -> str:
    """The name of the module that called the wrapper which calls this. C code has none."""
    try:
        return str(sys._getframe(2).f_globals.get("__name__"))
    except ValueError:
        return ""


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

    def __init__(self, extension: Any, way: str) -> None:
        self._extension = extension
        self._way = way
        self._wrapped: list[tuple[type, str, Any, Any]] = []

    def wrap(
        self, kinds: Iterable[type], names: Iterable[str], communicates: Test = lambda *_: True
    ) -> None:
        for kind in kinds:
            for name in names:
                if hasattr(kind, name):
                    self._wrap(kind, name, communicates)

    def _wrap(self, kind: type, name: str, communicates: Test) -> None:
        own, method = vars(kind).get(name), getattr(kind, name)

        @functools.wraps(method)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._wrapped and not torch.compiler.is_compiling():
                module = _calling_module()
                with contextlib.suppress(TypeError):  # the method will refuse such an argument
                    if communicates(args[0] if args else None, module):
                        self._note()
            if self._way == STORE:
                # The sampler reads this variable while the call blocks: see wait_probe.cpp.
                store_keys = next(iter((*args[1:], *kwargs.values())), "")  # noqa: F841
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
