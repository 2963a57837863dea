"""Opens commlens's own records."""

import contextlib
import functools
import mmap
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from commlens.errors import InputError
from commlens.readers.files import naming
from commlens.record import layout
from commlens.record.decoding import Record, decode, decode_index, decode_tail
from commlens.record.header import Header, check_size, parse_header
from commlens.record.image import is_over, take_image, without_events, write_image
from commlens.record.layout import Image, Keeping

# A file that its keeper is just rewriting is tried again, for up to about a second.
_TRIES, _PAUSE_S = 10, 0.1
_UNMAPPED_BYTES = 2**20  # up to which reading a file is quicker than mapping it


class CopyError(Exception):
    """A record could not be copied, which is no fault of the record's."""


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
    """Reads a record, from its process's memory if possible, as the file is a moment behind."""
    if newest and newest.tail_only:
        tail = functools.partial(decode_tail, header=file.header, last=newest.events)
        return _read_settled(file, tail, least_tries=1)
    header = file.header
    if header.record_bytes <= _UNMAPPED_BYTES and is_over(header) and not header.is_being_kept:
        with naming(file.path), file.path.open("rb", buffering=0) as opened:
            check_size(header, len(data := opened.read(header.record_bytes)))
            return decode(header, np.frombuffer(data, np.uint8), newest and newest.events)
    return _read_settled(file, lambda memory: decode(*take_image(memory), newest and newest.events))


def index_copy(file: RecordFile, copy: Path) -> Record:
    """Indexes a record that may still change, in a copy that it makes."""

    def index(memory: mmap.mmap) -> Record:
        try:
            copy.unlink(missing_ok=True)  # an earlier try may still be mapped
            with copy.open("x+b") as target:
                write_image(memory, target)
                return decode_index(mmap.mmap(target.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            raise CopyError(error.strerror or str(error)) from error

    return _read_settled(file, index)


def _read_settled(
    file: RecordFile, read: Callable[[mmap.mmap], Record], least_tries: int = 2
) -> Record:
    """A file that was rewritten meanwhile is read so often, and then while it seems damaged."""
    if memory := _open_memory(file):
        with naming(file.path), memory:
            return _read_from(memory, read)
    for tries in range(1, _TRIES + 1):
        with naming(file.path), file.path.open("rb", buffering=0) as opened:
            record = _read_from(opened, read)
        rounds = record.header.copy_round
        settled = not rounds or file.is_copy or record.header.keeping is Keeping.FINAL
        if settled or (tries >= least_tries and not record.damaged):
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
    return index_file(file)


def index_file(file: RecordFile) -> Record:
    """Takes a record that no longer changes."""
    with naming(file.path), file.path.open("rb") as opened:
        check_size(file.header, os.fstat(opened.fileno()).st_size)
        return decode_index(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ))


def read_image(path: str | Path) -> Image:
    """Reads all of a record but its events."""
    return without_events(read_record(open_record(Path(path)), Newest(0)).image)


def map_image(path: str) -> Image:
    """Maps a record that no longer changes, so that only what is looked at is read."""
    with naming(Path(path)), open(path, "rb", buffering=0) as opened:
        header = parse_header(opened.read(layout.HEADER_BYTES))
        check_size(header, os.fstat(opened.fileno()).st_size)
        memory = mmap.mmap(opened.fileno(), header.record_bytes, access=mmap.ACCESS_READ)
    return np.frombuffer(memory, np.uint8)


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


def _read_from(file: BinaryIO, read: Callable[[mmap.mmap], Record]) -> Record:
    while True:
        if not os.fstat(file.fileno()).st_size:
            raise InputError("it is empty")
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            return read(memory)
        except InputError:
            if memory.size() <= len(memory):  # else it grew just after we mapped it
                raise
