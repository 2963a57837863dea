"""Notes in the record which ways of communicating are in use that the hook can't see."""

import functools
import sys
from typing import Any

import torch

from commlens.unseen import GRAPHS, SYMMETRIC_MEMORY, WAYS, bit_of


def watch(extension: Any) -> None:
    watcher = _ImportWatcher(extension)
    for name in list(sys.modules):
        watcher.find_spec(name)
    sys.meta_path.insert(0, watcher)
    _note_first_call(extension, torch.cuda.CUDAGraph, "replay", GRAPHS)
    memory = torch._C._distributed_c10d._SymmetricMemory
    _note_first_call(extension, memory, "rendezvous", SYMMETRIC_MEMORY)


class _ImportWatcher:
    """An import finder that finds nothing.

    It goes by submodules, which are only looked for once their package has been found.
    """

    def __init__(self, extension: Any) -> None:
        self._extension = extension
        self._prefixes = tuple(prefix for prefixes in WAYS.values() for prefix in prefixes)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith(self._prefixes):
            for way, prefixes in WAYS.items():
                self._extension.note_unseen(bit_of(way) * name.startswith(prefixes))


def _note_first_call(extension: Any, kind: type, name: str, way: str) -> None:
    """The method then takes its place again, so later calls cost nothing."""
    original, method = vars(kind)[name], getattr(kind, name)

    @functools.wraps(method)
    def first_call(*args: Any, **kwargs: Any) -> Any:
        extension.note_unseen(bit_of(way))
        if getattr(kind, name) is first_call:
            setattr(kind, name, original)
        return method(*args, **kwargs)

    setattr(
        kind, name, staticmethod(first_call) if isinstance(original, staticmethod) else first_call
    )
