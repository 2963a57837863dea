"""Takes a set of tools through a wait, warm-up and active schedule."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from commlens.capture import controls, live, loader, settings
from commlens.capture.profiling import registry
from commlens.capture.profiling.tool import Tool, Trace
from commlens.errors import warn

_P = ParamSpec("_P")
_R = TypeVar("_R")
Handler = str | Callable[[Trace], object]

_turn = threading.Lock()  # held by the one session that runs


class profile:
    """Profiles a `with` block or a decorated function. See docs/reference/profiling.md."""

    def __init__(
        self,
        directory: str | os.PathLike[str] = "commlens-profile",
        tools: Iterable[str] = ("torch",),
        *,
        wait: int = 0,
        warmup: int = 0,
        active: int | None = None,
        repeat: int = 1,
        ranks: Iterable[int] | None = None,
        activities: Iterable[Any] | None = None,
        on_trace_ready: Handler | Sequence[Handler] = (),
        options: Mapping[str, Mapping[str, Any]] | None = None,
        enabled: bool = True,
    ) -> None:
        if min(wait, warmup, repeat) < 0 or (active is not None and active < 1):
            raise ValueError(
                "wait, warmup and repeat can't be negative, and active must be positive"
            )
        self.directory = Path(directory).absolute()
        self.traces: list[Trace] = []
        self._schedule = wait, warmup, active, repeat
        self._ranks = None if ranks is None else set(ranks)
        self._enabled = enabled and not settings.disabled()
        self._names = list(dict.fromkeys([tools] if isinstance(tools, str) else tools))
        self._options = options or {}
        self._activities = list(activities or ())
        self._handlers = (
            on_trace_ready if isinstance(on_trace_ready, list | tuple) else [on_trace_ready]
        )
        self._session: _Session | None = None
        self._entries: list[_Session | None] = []

    def __enter__(self) -> profile:
        self._entries.append(session := self._open())
        self._session = session or self._session
        return self

    def __exit__(self, *_: object) -> None:
        if session := self._entries.pop():
            session.close()
            self._session = None

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def profiled(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with self:
                return function(*args, **kwargs)

        return profiled

    def step(self) -> None:
        """Ends an iteration. `commlens.step()` does as well: whichever is called first counts."""
        if self._session:
            self._session.step(self)

    def _open(self) -> _Session | None:
        if not self._enabled:
            return None
        # On every rank, so that a misspelt name doesn't end just one of them.
        tools = {
            name: registry.find("tools", name)(**self._options.get(name, {}))
            for name in self._names
        }
        handlers = [_found("handlers", each) for each in self._handlers]
        activities = [
            registry.find("activities", each)() if isinstance(each, str) else each
            for each in self._activities
        ]
        if self._ranks is not None and _rank() not in self._ranks:
            return None
        if not _turn.acquire(blocking=False):
            warn("a profile is already running, so this one does nothing")
            return None
        return _Session(self, tools, handlers, activities or None)


class _Session:
    """A tool that raises costs a warning and its own output, and never the job."""

    def __init__(
        self,
        owner: profile,
        tools: dict[str, Tool],
        handlers: list[Callable[[Trace], object]],
        activities: list[Any] | None,
    ) -> None:
        self._owner, self._tools, self._handlers = owner, tools, handlers
        self._set_up: list[tuple[str, Tool]] = []
        self._lock = threading.RLock()
        self._pid, self._token, self._rank = os.getpid(), os.urandom(4).hex(), _rank()
        self._step = self._cycle = 0
        self._phase, self._closed, self._traced = "wait", False, False
        self._driver: object = None
        atexit.register(self.close)
        _time_devices(wanted=True)
        self._each(lambda tool: tool.setup(activities))
        self._set_up = list(self._tools.items())
        controls.step_listener = functools.partial(self.step, controls)
        self._enter_phase()

    def step(self, driver: object) -> None:
        with self._lock:
            self._driver = self._driver or driver
            if driver is not self._driver or self._closed or os.getpid() != self._pid:
                return
            self._step += 1
            wait, warmup, active, _ = self._owner._schedule
            if self._phase == "active" and active and self._step % (wait + warmup + active) == 0:
                self._stop()
            if self._phase == "active":
                self._each(lambda tool: tool.step(self._step))
            else:
                self._enter_phase()

    def close(self) -> None:
        with self._lock:
            if self._closed or os.getpid() != self._pid:
                return
            self._closed, controls.step_listener = True, None
            atexit.unregister(self.close)
            try:
                if self._phase == "active":
                    self._stop()
                elif not self._cycle:
                    warn(f"the profile ended after {self._step} steps, before it became active")
                if not self._traced and self._cycle and (path := live.save(self._owner.directory)):
                    self._hand_over(Trace(path, "commlens", self._rank, self._cycle - 1))
            finally:
                self._tools = dict(reversed(self._set_up))
                self._each(lambda tool: tool.finish())
                _time_devices(wanted=False)
                _turn.release()

    def _enter_phase(self) -> None:
        wait, warmup, active, repeat = self._owner._schedule
        position = self._step % (wait + warmup + active) if active else self._step
        if 0 < repeat <= self._cycle:
            return
        if self._phase == "wait" and position >= wait:
            self._phase = "warmup"
            self._each(lambda tool: tool.warm_up())
        if position >= wait + warmup:
            self._phase, self._rank = "active", _rank(self._rank)
            self._each(lambda tool: tool.start(self._step))
            controls.region_listener = self._region

    def _region(self, name: str, function: Callable[..., Any] | None) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if os.getpid() == self._pid:
            self._each(lambda tool: stack.enter_context(tool.region(name, function)))
        return stack

    def _stop(self) -> None:
        controls.region_listener, self._phase = None, "wait"
        self._rank, directory = _rank(self._rank), self._owner.directory
        with contextlib.suppress(OSError):  # the tools will say so
            directory.mkdir(parents=True, exist_ok=True)
        host = os.uname().nodename.partition(".")[0]
        stem = directory / f"rank-{self._rank}.{host}.{self._token}.{self._cycle}"
        written = self._each(lambda tool: list(tool.stop(stem, self._step) or ()))
        self._cycle += 1
        self._traced |= "torch" in written
        for name, paths in written.items():
            for path in paths:
                self._hand_over(Trace(path, name, self._rank, self._cycle - 1))

    def _hand_over(self, trace: Trace) -> None:
        self._owner.traces.append(trace)
        for handler in self._handlers:
            try:
                handler(trace)
            except Exception as error:
                warn(f"a handler failed on {trace.path}: {error}")

    def _each(self, action: Callable[[Tool], _R]) -> dict[str, _R]:
        results = {}
        for name, tool in list(self._tools.items()):
            try:
                results[name] = action(tool)
            except Exception as error:
                self._tools.pop(name, None)
                warn(f"the {name} tool is off: {error}")
        return results


def _found(kind: str, value: Any) -> Any:
    return registry.find(kind, value) if isinstance(value, str) else value


def _rank(known: int | None = None) -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return (settings.launcher_place() or (0,))[0] if known is None else known


def _time_devices(*, wanted: bool) -> None:
    settings.profiling = wanted
    if loader.extension is not None:
        from commlens.capture import device_timing

        device_timing.configure(loader.extension)
