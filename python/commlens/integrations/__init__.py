"""Callbacks that put a job's step time and budget into its framework's own loggers.

Each imports its framework only when it is first named, so neither needs the other's.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from commlens.integrations.lightning import LightningCallback
    from commlens.integrations.trainer import TrainerCallback

__all__ = ["LightningCallback", "TrainerCallback"]
_MODULES = {"LightningCallback": "lightning", "TrainerCallback": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
