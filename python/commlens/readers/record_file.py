"""Opens commlens's own records."""

import contextlib
import mmap
import time
from dataclasses import dataclass
from pathlib import Path

from commlens.errors import InputError
from commlens.readers.files import naming
from commlens.record import layout
from commlens.record.decoding import Record, decode
from commlens.record.header import Header, check_size, parse_header
from commlens.record.image import take_image, without_events
from commlens.record.layout import Image

_MIRROR_TRIES, _MIRROR_PAUSE_S = 10, 0.1


@dataclass(frozen=True)
class RecordFile:
    path: Path
    header: Header

    @property
    def is_mirror(self) -> bool:
        return self.header.mirror_round > 0


def has_magic(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(layout.MAGIC)) == layout.MAGIC
    return False


def open_record(path: Path) -> RecordFile:
    with naming(path), path.open("rb") as file:
        header = parse_header(file.read(layout.HEADER_BYTES))
        check_size(header, path.stat().st_size)  # after the header, since a live file grows
    return RecordFile(path, header)


def read_record(path: Path, last: int | None = None) -> Record:
    """A mirror is read again if it changed meanwhile, unless it never holds still."""
    record = _read_once(path, last)
    for _ in range(_MIRROR_TRIES if record.header.mirror_round else 0):
        rounds = record.header.mirror_round
        if rounds % 2 == 0 and open_record(path).header.mirror_round == rounds:
            break
        time.sleep(_MIRROR_PAUSE_S)
        record = _read_once(path, last)
    return record


def read_image(path: Path) -> Image:
    """Without its events. A mirror goes when its process exits."""
    gone = path.suffix == layout.MIRROR_SUFFIX and not path.exists()
    return without_events(read_record(path.with_suffix("") if gone else path, last=0).image)


def _read_once(path: Path, last: int | None) -> Record:
    with naming(path), path.open("rb") as file:
        while True:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            try:
                return decode(take_image(memory), last)
            except InputError:
                if memory.size() <= len(memory):  # else it grew just after we mapped it
                    raise
