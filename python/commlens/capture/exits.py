"""Notes how a process ends: with which status, and by which exception."""

import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from types import TracebackType
from typing import Any, NoReturn

from commlens.capture.builtin_wrapper import BuiltinWrapper


def watch(extension: Any, plumbing: Sequence[str]) -> None:
    """`plumbing` has the starts of the paths at which no exception is the user's own."""

    def note(error: BaseException | None, trace: TracebackType | None = None) -> None:
        """An exit from a handler counts for the exception that was being handled."""
        if isinstance(error, SystemExit):
            error, trace = error.__context__ if error.code else None, None
        if error is None:
            return
        places = [
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(trace or error.__traceback__)
        ]
        own = [place for place in places if not place[0].startswith(tuple(plumbing))]
        if places:
            file, line, function = (own or places)[-1]
            texts = type(error).__name__, f"{file}:{line}", function
            extension.note_fatal_exception(*(each.encode(errors="replace") for each in texts))

    def note_uncaught() -> None:
        if multiprocessing.parent_process() is None:  # a fork would find its parent's
            note(getattr(sys, "last_value", None))

    hard_exit, soft_exit = os._exit, sys.exit

    def _exit(status: int) -> NoReturn:
        """It goes past the hook's own exit handler, and would look like a kill."""
        if isinstance(status, int) and -(2**31) <= status < 2**31:  # or the call raises
            if status:
                note(sys.exc_info()[1])
            extension.mark_exit(status & 0xFF)
        hard_exit(status)

    def exit(status: Any = None, /) -> NoReturn:
        if status is not None and (type(status) is not int or status):
            note(sys.exc_info()[1])
        soft_exit(status)

    os._exit = BuiltinWrapper(os, hard_exit, _exit)
    sys.exit = BuiltinWrapper(sys, soft_exit, exit)
    # multiprocessing catches what its target raises. Python keeps any other uncaught exception,
    # and this runs before it joins the job's threads, which may never end.
    BaseProcess.run = extension.watched_method(BaseProcess.run, note)  # type: ignore[method-assign]
    threading._register_atexit(note_uncaught)  # type: ignore[attr-defined]
