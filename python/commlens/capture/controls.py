"""What a job can tell the recorder. All of it is harmless when nothing is being recorded."""

from __future__ import annotations

import contextlib
import sys
import threading
from types import TracebackType

from commlens.capture import loader


class _Regions(threading.local):
    def __init__(self) -> None:
        self.names: list[str] = []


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
    if not _compiling() and loader.extension is not None:
        loader.extension.end_step()


class region(contextlib.ContextDecorator):
    """Names the ops that this thread issues inside a `with` block or a decorated function."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError('a region needs a name, as in commlens.region("eval")')
        self.name = name

    def __enter__(self) -> None:
        if not _compiling():
            _regions.names.append(self.name)
            _send_region()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not _compiling() and _regions.names:
            _regions.names.pop()
            _send_region()


def _compiling() -> bool:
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
        names = _regions.names
        loader.extension.set_region(names[-1].encode(errors="replace") if names else None)


loader.on_install += [_send_enabled, _send_region]
