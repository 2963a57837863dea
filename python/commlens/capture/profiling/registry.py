"""Tools, activities and handlers by name: ours, those of other packages, and a program's own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

_OURS = "commlens.capture.profiling.tools"
_BUILT_IN = {
    "tools": {"torch": "TorchTool", "line": "LineTool", "nvtx": "NvtxTool"},
    "activities": {"cpu": "cpu_activity", "cuda": "cuda_activity"},
    "handlers": {},
}
_lock = threading.RLock()  # loading an entry point may register more
_registered: dict[tuple[str, str], Callable[..., Any]] = {}


def register(kind: str, name: str, value: Callable[..., Any]) -> None:
    """`kind` is "tools", "activities" or "handlers". A name can be given only once."""
    if kind not in _BUILT_IN:
        raise ValueError(f"{kind!r} is not one of {', '.join(_BUILT_IN)}")
    with _lock:
        if name in _BUILT_IN[kind] or _registered.setdefault((kind, name), value) is not value:
            raise ValueError(f"{name!r} is already among the {kind}")


def find(kind: str, name: str) -> Callable[..., Any]:
    """Only the package that has this name is imported."""
    from importlib.metadata import EntryPoint, entry_points

    with _lock:
        if (kind, name) not in _registered:
            offered = {point.name: point for point in entry_points(group=f"commlens.{kind}")}
            for ours, attribute in _BUILT_IN[kind].items():
                offered[ours] = EntryPoint(ours, f"{_OURS}:{attribute}", kind)
            if name not in offered:
                known = sorted({*offered, *(each for of, each in _registered if of == kind)})
                raise ValueError(f"{name!r} is not among the {kind}: {', '.join(known) or 'none'}")
            _registered.setdefault((kind, name), offered[name].load())
        return _registered[kind, name]
