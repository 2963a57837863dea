"""Opens commlens's own records."""

import contextlib
import functools
import mmap
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from commlens.errors import InputError
from commlens.readers.files import naming
from commlens.record import layout
from commlens.record.decoding import Record, decode, decode_index, decode_tail
from commlens.record.header import Header, check_size, parse_header
from commlens.record.image import take_image, without_events
from commlens.record.layout import Image, Keeping

# A file that its keeper is just rewriting is tried again, for up to about a second.
_TRIES, _PAUSE_S = 10, 0.1


class Newest(NamedTuple):
    """How much of a record is read."""

    events: int
    # Up to where the file was when it was opened. Otherwise all of it is searched, for what is
    # older but unfinished, and for the set-up.
    tail_only: bool = False


@dataclass(frozen=True)
class RecordFile:
    """A record's path and header. The rest of it is read only when that is asked for."""

    path: Path
    header: Header
    inode: int

    @property
    def is_copy(self) -> bool:
        """Whether it was copied while the process lived, so that nobody writes it any more."""
        return self.header.is_being_kept and self.header.inode != self.inode


def has_magic(path: Path) -> bool:
    """Tells whether a file begins as a record does."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(layout.MAGIC)) == layout.MAGIC
    return False


def is_local(header: Header) -> bool:
    """Whether its process is, or would be, one that this one can see."""
    return (header.boot_id, header.pid_namespace) == _own_kernel()


@functools.cache
def _own_kernel() -> tuple[str, int] | None:
    with contextlib.suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # Other users' processes can be hidden, and then their absence shows nothing.
        os.stat("/proc/1/stat")
        return boot_id, os.stat("/proc/self/ns/pid").st_ino
    return None


def open_record(path: Path) -> RecordFile:
    with naming(path), path.open("rb", buffering=0) as file:
        header = parse_header(file.read(layout.HEADER_BYTES))
        status = os.fstat(file.fileno())  # after the header, since a live file grows
        check_size(header, status.st_size)
    return RecordFile(path, header, status.st_ino)


def read_record(file: RecordFile, newest: Newest | None = None) -> Record:
    """Reads a record, from its process's memory if possible, as the file is a moment behind.

    A file that was rewritten meanwhile is read once more, and then only while it seems damaged.
    """
    if memory := _open_memory(file):
        with naming(file.path), memory:
            return _read_from(memory, file.header, newest)
    for tries in range(1, _TRIES + 1):
        with naming(file.path), file.path.open("rb") as opened:
            record = _read_from(opened, file.header, newest)
        rounds = record.header.copy_round
        settled = not rounds or file.is_copy or record.header.keeping is Keeping.FINAL
        if settled or ((tries > 1 or (newest and newest.tail_only)) and not record.damaged):
            break
        if rounds % 2 == 0 and open_record(file.path).header.copy_round == rounds:
            break
        time.sleep(_PAUSE_S * (rounds % 2))
    return record


def read_index(file: RecordFile) -> Record | None:
    """Indexes the record of an ended process, or returns None while its keeper still writes it."""
    if memory := _open_memory(file):
        memory.close()
        return None
    with naming(file.path), file.path.open("rb") as opened:
        check_size(file.header, os.fstat(opened.fileno()).st_size)
        return decode_index(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ))


def read_image(path: str | Path) -> Image:
    """Reads all of a record but its events."""
    return without_events(read_record(open_record(Path(path)), Newest(0)).image)


def _open_memory(file: RecordFile) -> BinaryIO | None:
    header = file.header
    if not header.is_being_kept or file.is_copy or not is_local(header):
        return None
    link = Path(f"/proc/{header.keeper_pid}/fd/{layout.KEEPER_FD}")
    # The keeper may be gone, or another user's, and its pid may be another process's by now.
    with contextlib.suppress(OSError, InputError):
        if (
            os.readlink(link).startswith("/memfd:commlens")
            and open_record(link).header.id == header.id
        ):
            return link.open("rb")
    return None


def _read_from(file: BinaryIO, header: Header, newest: Newest | None) -> Record:
    while True:
        if not os.fstat(file.fileno()).st_size:
            raise InputError("it is empty")
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            if newest and newest.tail_only:
                return decode_tail(memory, header, newest.events)
            return decode(*take_image(memory), newest and newest.events)
        except InputError:
            if memory.size() <= len(memory):  # else it grew just after we mapped it
                raise
