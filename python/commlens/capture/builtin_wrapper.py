"""Wraps a function that is written in C."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any


class BuiltinWrapper:
    """Takes the place of a function that is written in C, and behaves as one.

    A Python function would become a method when it is put in a class, and cloudpickle would try to
    copy it, with the extension that it calls.
    """

    def __init__(self, module: ModuleType, builtin: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, builtin)
        self.__module__, self.__qualname__ = module.__name__, builtin.__name__
        self._call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(self.__qualname__)
