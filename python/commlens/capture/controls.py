"""What a job can tell the recorder. All of it is harmless when nothing is being recorded."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from commlens.capture import loader

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Regions(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[bytes, contextlib.ExitStack | None]] = []


# Set while a profile wants to hear of them.
step_listener: Callable[[], None] | None = None
region_listener: Callable[[str, Callable[..., Any] | None], contextlib.ExitStack] | None = None


_enabled = True
_regions = _Regions()


def enable() -> None:
    """Resumes the recording."""
    _set_enabled(True)


def disable() -> None:
    """Pauses the recording. Ops are still counted, so later ones line up with other ranks'."""
    _set_enabled(False)


def is_enabled() -> bool:
    return loader.wanted and _enabled


def step() -> None:
    """Ends an iteration. The first is step 0."""
    if not is_compiling():
        if loader.extension is not None:
            loader.extension.end_step()
        if step_listener is not None:
            step_listener()


class region(contextlib.ContextDecorator):
    """Names the ops that this thread issues inside a `with` block or a decorated function."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError('a region needs a name, as in commlens.region("eval")')
        self.name = name

    def __enter__(self) -> None:
        self._enter(None)

    def __exit__(self, *_: object) -> None:
        if not is_compiling() and _regions.open:
            profiled = _regions.open.pop()[1]
            _send_region()
            if profiled is not None:
                profiled.close()

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:  # type: ignore[override]
        @functools.wraps(function)
        def marked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            self._enter(function)
            try:
                return function(*args, **kwargs)
            finally:
                self.__exit__()

        return marked

    def _enter(self, function: Callable[..., Any] | None) -> None:
        if not is_compiling():
            listener = region_listener
            profiled = None if listener is None else listener(self.name, function)
            _regions.open.append((self.name.encode(errors="replace"), profiled))
            _send_region()


class idle(contextlib.ContextDecorator):
    """Says that this rank is waiting for work, inside a `with` block or a decorated function."""

    def __enter__(self) -> None:
        if loader.extension is not None and not is_compiling():
            loader.extension.begin_idle()

    def __exit__(self, *_: object) -> None:
        if loader.extension is not None and not is_compiling():
            loader.extension.end_idle()


def is_compiling() -> bool:
    """In code that torch.compile traces, a mark does nothing rather than break the graph."""
    return loader.extension is not None and sys.modules["torch"].compiler.is_dynamo_compiling()


def _set_enabled(enabled: bool) -> None:
    global _enabled
    _enabled = enabled
    _send_enabled()


def _send_enabled() -> None:
    if loader.extension is not None:
        loader.extension.set_enabled(_enabled)


def _send_region() -> None:
    if loader.extension is not None:
        regions = _regions.open
        loader.extension.set_region(regions[-1][0] if regions else None)


loader.on_install += [_send_enabled, _send_region]
