"""Runs the user's command for each new finding or slowdown."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from commlens.errors import warn

_LIMIT_S = 60  # a command that hangs must not hold up the later findings for good


class OnFinding:
    """Runs the command of --on-finding in the background, with a finding's JSON as its input.

    The runs happen one at a time and in order, while the monitoring goes on.
    """

    def __init__(self, command: str | None) -> None:
        self._command, self._queue = command, ThreadPoolExecutor(1)

    def tell(self, json_text: str) -> None:
        if self._command:
            self._queue.submit(_run, self._command, json_text)

    def __enter__(self) -> "OnFinding":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._queue.shutdown(cancel_futures=failure is not None)


def _run(command: str, json_text: str) -> None:
    try:
        status = subprocess.run(
            command,
            shell=True,
            input=f"{json_text}\n".encode(),
            stdout=sys.stderr,
            timeout=_LIMIT_S,
        ).returncode
    except subprocess.TimeoutExpired:
        warn(f"the command of --on-finding was ended after {_LIMIT_S} s")
    except OSError as error:
        warn(f"the command of --on-finding can't be run: {error.strerror}")
    else:
        if status:
            warn(f"the command of --on-finding exited with status {status}")
