"""Tells the hook what Python calls each thread, and where it was started."""

import functools
import threading
from typing import Any


def watch(extension: Any) -> None:
    for running in threading.enumerate():
        if running.native_id is not None and running is not threading.main_thread():
            extension.name_thread(running.native_id, _name_of(running))
    start = threading.Thread.start

    @functools.wraps(start)
    def start_declared(self: Any) -> None:
        declare, name = extension.thread_starter(), _name_of(self)

        # A new thread calls this before it runs, and it doesn't stay on the stack.
        def set_native_id() -> None:
            type(self)._set_native_id(self)
            declare(name)

        vars(self)["_set_native_id"] = set_native_id
        try:
            start(self)
        finally:
            vars(self).pop("_set_native_id", None)

    threading.Thread.start = start_declared  # type: ignore[method-assign]


def _name_of(thread: threading.Thread) -> bytes:
    """Not through `name`, which a subclass may have given code of its own."""
    name = vars(thread).get("_name")
    return str.encode(name, errors="replace") if isinstance(name, str) else b"Thread"
