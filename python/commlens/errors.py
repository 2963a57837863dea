"""How commlens tells people that something is wrong."""

import contextlib
import sys


class InputError(Exception):
    """Input that can't be used. The message names the file and the cause."""


def warn(message: str) -> None:
    """Not `warnings.warn`, which a job's filters could turn into an exception."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be closed or None
        sys.stderr.write(f"commlens: warning: {message}\n")
