"""Tells the hook when one of a GPU's streams is made to wait for another."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch


class _Waits:
    def __init__(self, extension: Any) -> None:
        self._extension = extension
        self._awaiters: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def recorded(self, event: Any, stream: Any) -> None:
        with contextlib.suppress(TypeError):  # an event that takes no weak reference
            self._awaiters[event] = self._awaiter_for(stream)

    def for_event(self, stream: Any, event: Any) -> None:
        with contextlib.suppress(TypeError):
            self._await(stream, self._awaiters.get(event))

    def for_stream(self, stream: Any, other: Any) -> None:
        self._await(stream, self._awaiter_for(other))

    def _awaiter_for(self, stream: Any) -> Any:
        if not _is_on_gpu(stream):
            return None
        return self._extension.awaiter_for(stream.stream_id, stream.device_index)

    def _await(self, stream: Any, awaiter: Any) -> None:
        if awaiter and _is_on_gpu(stream):
            awaiter(stream.stream_id, stream.device_index)


def _is_on_gpu(stream: Any) -> bool:
    return isinstance(stream, torch.Stream) and stream.device.type == "cuda"


def _or_current(stream: Any) -> Any:
    is_implied = stream is None and torch.cuda.is_initialized()
    return torch.cuda.current_stream() if is_implied else stream


def watch(extension: Any) -> None:
    """The methods of `torch.cuda.Stream` come down to those of its `Event`.

    Those of the plain `torch.Stream` are written in C, and don't.
    """
    waits = _Waits(extension)

    def wrap(
        kind: type,
        name: str,
        before: Callable[[Any, Any], None] = lambda *_: None,
        after: Callable[[Any, Any, Any], None] = lambda *_: None,
    ) -> None:
        method = getattr(kind, name)

        @functools.wraps(method)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return method(self, *args, **kwargs)
            argument = args[0] if args else next(iter(kwargs.values()), None)
            before(self, argument)
            result = method(self, *args, **kwargs)
            after(self, argument, result)
            return result

        extension.set_type_attribute(kind, name, wrapper)

    for kind in (torch.cuda.Event, torch.Event):
        wrap(kind, "record", after=lambda event, on, _: waits.recorded(event, _or_current(on)))
        wrap(kind, "wait", before=lambda event, on: waits.for_event(_or_current(on), event))
    wrap(torch.Stream, "record_event", after=lambda on, _, event: waits.recorded(event, on))
    wrap(torch.Stream, "wait_event", before=waits.for_event)
    wrap(torch.Stream, "wait_stream", before=waits.for_stream)
