"""This process's own record. NumPy and msgspec are imported only when it is asked for."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from commlens.capture import loader
from commlens.errors import warn

if TYPE_CHECKING:
    from pathlib import Path

    from commlens.record.decoding import Record
    from commlens.record.events import Event


def events() -> list[Event]:
    """This process's events so far, oldest first."""
    from commlens.record.events import events_of

    record = _read()
    return [] if record is None else events_of(record)


def table() -> str:
    """This process's events so far, summed up as text."""
    from commlens.views.totals import totals_text

    return totals_text(_read())


def save(directory: str | os.PathLike[str]) -> Path | None:
    """Writes this process's record into `directory`, and returns the file.

    A later call replaces this process's own copy and no other file. Rather than end the job, a
    failure prints a warning and returns None.
    """
    from pathlib import Path

    from commlens.record.image import mark_saved, take_image

    if loader.extension is None:
        warn(f"nothing was saved to {directory}, since nothing is being recorded")
        return None
    name, live_path = map(os.fsdecode, loader.extension.make_record())
    path = Path(directory, name)
    unfinished = path.with_name(f".{name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and os.path.exists(live_path) and path.samefile(live_path):
            return path  # it is already there, and goes on growing
        try:
            _, image = take_image(loader.extension.record_memory())
            unfinished.write_bytes(mark_saved(image).data)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        warn(f"nothing was saved to {directory}: {error.strerror}")
        return None
    return path


def _read() -> Record | None:
    from commlens.record.decoding import decode
    from commlens.record.image import take_image

    memory = None if loader.extension is None else loader.extension.record_memory()
    return None if memory is None else decode(*take_image(memory))
