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
    def start_declared(thread: Any) -> None:
        declare, name = extension.thread_starter(), _name_of(thread)

        # A new thread calls this before it runs, and it doesn't stay on the stack.
        def set_native_id() -> None:
            type(thread)._set_native_id(thread)
            declare(name)

        vars(thread)["_set_native_id"] = set_native_id
        try:
            start(thread)
        finally:
            vars(thread).pop("_set_native_id", None)

    threading.Thread.start = start_declared  # type: ignore[assignment,method-assign]


def _name_of(thread: threading.Thread) -> bytes:
    return str(thread.name).encode(errors="replace")
