"""How commlens tells people that something is wrong."""

import contextlib
import os
import re
import sys
from collections.abc import Sequence

_LISTED = 5  # problems, so that an error stays one short message


class InputError(Exception):
    """Input that can't be used. The message names the file and the cause."""


def unusable(path: os.PathLike[str], cause: str) -> str:
    """The warning for a file that is passed over."""
    return f"{path} can't be used: {cause}"


def tells_of_unread_file(warning: str) -> bool:
    return bool(re.search(r" can't be (used|read): ", warning))


def nothing_usable(problems: Sequence[str]) -> InputError:
    """Takes a message for each file."""
    more = f"; and {len(problems) - _LISTED} more files" if len(problems) > _LISTED else ""
    return InputError("; ".join(problems[:_LISTED]) + more)


def warn(message: str) -> None:
    """Not `warnings.warn`, which a job's filters could turn into an exception."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be closed or None
        sys.stderr.write(f"commlens: warning: {message}\n")
