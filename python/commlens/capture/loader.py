"""Installs the hook as soon as torch is there, without being the one to import torch."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from commlens.capture import settings
from commlens.errors import warn

_ATTACHED = "_commlens_extension"

extension: Any = None
"""The compiled module, once the hook is installed."""

wanted = False
"""Whether the hook is installed, or will be when torch is imported."""

on_install: list[Callable[[], None]] = []


def start() -> None:
    global wanted
    wanted = not settings.disabled()
    if wanted and "torch" in sys.modules:
        _install()
    elif wanted:
        sys.meta_path.insert(0, _TorchWatcher())


def cancel() -> None:
    """Keeps a later import of torch from installing the hook."""
    global wanted
    wanted = False


def open_extension() -> ModuleType:
    """Raises `BuildError`, or `ImportError` if there is no torch or the binary doesn't load."""
    import torch.distributed

    from commlens.capture import build, cache

    if not torch.distributed.is_available():
        raise build.BuildError("this torch was built without torch.distributed")
    spec = importlib.util.spec_from_file_location("commlens._commlens", cache.find_or_build())
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _attached_extension() -> ModuleType:
    """A process has one hook, however often this package is dropped from `sys.modules`."""
    module: ModuleType | None = getattr(sys, _ATTACHED, None)
    if module is not None:
        from commlens.capture import optimizers

        optimizers.watch_global(module)
        return module
    module = open_extension()
    from commlens.capture import adapters

    adapters.attach(module)
    setattr(sys, _ATTACHED, module)
    return module


def _install() -> None:
    global extension
    if not wanted or extension is not None:
        return
    try:
        extension = _attached_extension()
        for callback in on_install:
            callback()
    except Exception as error:  # whatever it is, the job goes on
        cancel()
        warn(f"nothing is recorded: {error}")


class _TorchWatcher:
    """An import finder that finds what the others do, and adds a last step to torch's import."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later)
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_install(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == "torch":
                _install()

        spec.loader.exec_module = execute_then_install  # type: ignore[method-assign]
        return spec
