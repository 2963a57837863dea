"""The tools and activities that come with commlens."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from commlens.capture.profiling.tool import Tool


def cpu_activity() -> Any:
    return ProfilerActivity.CPU


def cuda_activity() -> Any:
    return ProfilerActivity.CUDA


class _Ranges(Tool):
    """Names steps and regions. What is still open when a cycle stops is closed then."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[object, Any] = {}
        self._running = False

    def _begin(self, name: str) -> Any:
        raise NotImplementedError

    def _end(self, handle: Any) -> None:
        raise NotImplementedError

    def start(self, step: int) -> None:
        self._running = True
        self.step(step)

    def step(self, step: int) -> None:
        self._close("step")
        self._enter("step", f"ProfilerStep#{step}")

    @contextlib.contextmanager
    def region(self, name: str, function: Callable[..., Any] | None) -> Iterator[None]:
        self._enter(key := object(), name)
        try:
            yield
        finally:
            self._close(key)

    def stop(self, stem: Path, steps: int) -> Iterable[Path]:
        with self._lock:
            self._running = False
            while self._open:
                self._end(self._open.popitem()[1])
        return ()

    def _enter(self, key: object, name: str) -> None:
        with self._lock:
            if self._running:
                self._open[key] = self._begin(name)

    def _close(self, key: object) -> None:
        with self._lock:
            if key in self._open:
                self._end(self._open.pop(key))


class TorchTool(_Ranges):
    """Its options are those of `torch.profiler.profile`."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        inspect.signature(torch.profiler.profile).bind(**options)
        self._options = {"record_shapes": True} | options
        self._profiler: Any = None

    def setup(self, activities: list[Any] | None) -> None:
        self._options.setdefault("activities", activities)

    def warm_up(self) -> None:
        if torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
            raise RuntimeError("another torch.profiler is running")
        self._profiler = torch.profiler.profile(**self._options)  # type: ignore[arg-type]
        self._profiler.prepare_trace()

    def start(self, step: int) -> None:
        self._profiler.start_trace()
        super().start(step)

    def _begin(self, name: str) -> Any:
        # The profiler writes a name into its JSON as it is.
        safe = "".join(c if " " <= c <= "~" and c not in '"\\' else "?" for c in name)
        return torch.profiler.record_function(safe).__enter__()

    def _end(self, handle: Any) -> None:
        handle.__exit__(None, None, None)

    def stop(self, stem: Path, steps: int) -> Iterable[Path]:
        super().stop(stem, steps)
        profiler, self._profiler = self._profiler, None
        profiler.add_metadata_json("commlensEndedSteps", str(steps))
        profiler.stop_trace()
        path, hidden = Path(f"{stem}.pt.trace.json"), stem.with_name(f".{stem.name}.json")
        profiler.export_chrome_trace(str(hidden))
        return [hidden.rename(path)]

    def finish(self) -> None:
        if self._profiler is not None:  # torch can only stop what has started
            if not self._running:
                self._profiler.start_trace()
            super().stop(Path(), 0)
            self._profiler.stop_trace()


class NvtxTool(_Ranges):
    """For Nsight Systems, whose `--capture-range=cudaProfilerApi` then follows the schedule."""

    def setup(self, activities: list[Any] | None) -> None:
        self._end(self._begin("commlens"))  # raises in a torch without CUDA

    def start(self, step: int) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.profiler.start()
        super().start(step)

    def _begin(self, name: str) -> Any:
        return torch.cuda.nvtx.range_start(name)

    def _end(self, handle: Any) -> None:
        torch.cuda.nvtx.range_end(handle)

    def stop(self, stem: Path, steps: int) -> Iterable[Path]:
        super().stop(stem, steps)
        if torch.cuda.is_initialized():
            torch.cuda.profiler.stop()
        return ()


class LineTool(Tool):
    """Times each line of the functions that `commlens.region` decorates."""

    def __init__(self) -> None:
        try:
            from line_profiler import LineProfiler
        except ImportError as error:
            raise ImportError("the line tool needs `pip install line_profiler`") from error
        self._make = LineProfiler
        self._lock = threading.Lock()

    def start(self, step: int) -> None:
        self._profiler = self._make()
        self._functions: set[Callable[..., Any]] = set()

    def region(
        self, name: str, function: Callable[..., Any] | None
    ) -> contextlib.AbstractContextManager[Any]:
        if function is None or not inspect.isfunction(function := inspect.unwrap(function)):
            return contextlib.nullcontext()
        with self._lock:
            if function not in self._functions:
                self._functions.add(function)
                self._profiler.add_function(function)
        timing: contextlib.AbstractContextManager[Any] = self._profiler
        return timing

    def stop(self, stem: Path, steps: int) -> Iterable[Path]:
        path = Path(f"{stem}.lines.txt")
        with path.open("w", encoding="utf-8") as file:
            self._profiler.print_stats(stream=file, output_unit=1e-6)
        return [path]
