"""What a profiling tool is, and what it is told."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple


class Trace(NamedTuple):
    """A finished file, as a handler gets it."""

    path: Path
    tool: str
    rank: int
    cycle: int


class Tool:
    """Made once for each `profile`, with its `options`. Every method may be left as it is.

    `setup` and `finish` come once, and in between each cycle has `warm_up`, `start`, any number
    of `step`s and `stop`. Only `region` is called from other threads.
    """

    def setup(self, activities: list[Any] | None) -> None:
        pass

    def warm_up(self) -> None:
        pass

    def start(self, step: int) -> None:
        pass

    def step(self, step: int) -> None:
        """`step` begins."""

    def region(
        self, name: str, function: Callable[..., Any] | None
    ) -> contextlib.AbstractContextManager[Any]:
        """Encloses a `commlens.region`, which may outlast the cycle and may mark a function."""
        return contextlib.nullcontext()

    def stop(self, stem: Path, steps: int) -> Iterable[Path]:
        """Returns the files that it wrote, whose paths begin with `stem`. `steps` have ended."""
        return ()

    def finish(self) -> None:
        """Also after an exception, at exit, and in the midst of a warm-up."""
