"""The exception that a process's main thread is handling, or by which the process ended."""

import contextlib
from typing import Any, NamedTuple

from numpy.typing import NDArray

from commlens.record.definitions import DamagedError, Definitions


class NotedException(NamedTuple):
    """An exception without its message, which may hold the user's data."""

    type: str
    site: str | None  # the line that raised it, and that line's function
    function: str | None
    seen_ns: int  # first
    is_fatal: bool


def exception_of(cells: NDArray[Any], definitions: Definitions) -> NotedException | None:
    """Takes cells of `layout.EXCEPTION`, oldest first, and gives the newest."""
    for _, seen_ns, definition, is_fatal, _ in reversed(cells.tolist()):
        with contextlib.suppress(DamagedError):
            return NotedException(*definitions.exception(definition), seen_ns, bool(is_fatal))
    return None
