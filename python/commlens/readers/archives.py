"""Unpacks tar and zip archives, and files that a reader can't stream, within limits.

Only the bytes of regular files are taken from an archive, and never a link, a device or a mode. So
no member can lead a later one out of the scratch folder.
"""

import functools
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

from commlens.errors import InputError
from commlens.readers.files import CHUNK_BYTES, MAX_INFLATION, opening, plain_name
from commlens.readers.scratch import ScratchFolder

MAX_UNPACKED_BYTES = 16 * 2**30  # TMPDIR is often memory, so more is for the user to unpack
MAX_MEMBERS = 50_000  # a few files for each of 16,000 ranks, which take seconds to write
MAX_NESTING = 3  # a CI system's zip of a tar of each host's tar
# The records of a short job are mostly zeros, which pack to nothing. This takes a second to write.
_FREE_BYTES = 256 * 2**20
_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tzst")
# A run's directory often has its checkpoints, which are no input and would use up the limit.
_CHECKPOINTS = (".pt", ".pth", ".bin", ".ckpt", ".distcp", ".safetensors")
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")  # of a first member, and of an archive without any
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, ValueError)


class _Member(NamedTuple):
    """An entry of an archive. Only a regular file can be opened."""

    name: str
    size_bytes: int
    is_directory: bool
    open: Callable[[], IO[bytes]] | None


def has_archive_name(path: Path) -> bool:
    """In a directory only the name tells, since each checkpoint of torch's is a zip too."""
    return plain_name(path).lower().endswith(_SUFFIXES)


def is_archive(path: Path) -> bool:
    with opening(path) as content:
        start = content.read(tarfile.BLOCKSIZE)
    try:
        return start.startswith(_ZIP_MAGIC) or bool(
            tarfile.TarInfo.frombuf(start, "utf-8", "replace")
        )
    except tarfile.HeaderError:
        return False


class Unpacker:
    """Unpacks the files of one reading, which share the limits and one scratch folder."""

    def __init__(self) -> None:
        self.scratch: ScratchFolder | None = None
        self._sources: dict[Path, Path] = {}  # by where each was unpacked to
        self._bytes = self._members = 0
        self._allowed_bytes = _FREE_BYTES

    def unpack(self, archive: Path, nesting: int) -> tuple[Path, list[Path]]:
        """Returns the folder with the archive's files, and the members that are not files.

        `nesting` counts the archives around this one.
        """
        if nesting >= MAX_NESTING:
            raise InputError(f"it is past the limit of {MAX_NESTING} archives within each other")
        top, others = self._place_for(archive), []
        top.mkdir()
        try:
            for member in self._members_of(archive):
                is_checkpoint = member.name.endswith(_CHECKPOINTS)
                self._count(0 if is_checkpoint else member.size_bytes, members=1)
                if is_checkpoint:
                    continue
                parts = member.name.replace("\\", "/").split("/")  # PowerShell writes the former
                target = top.joinpath(*(part for part in parts if part != ".."))
                if member.open:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with member.open() as source, target.open("wb") as file:
                        shutil.copyfileobj(source, file, CHUNK_BYTES)
                elif not member.is_directory:
                    others.append(target)
        except _DAMAGE as error:
            raise InputError(f"it is truncated or damaged ({error})") from error
        except NotImplementedError as error:
            raise InputError(f"{str(error).lower()}; unpack it first") from error
        except OSError as error:
            raise InputError(
                f"unpacking it under TMPDIR failed ({error.strerror or error})"
            ) from error
        return top, others

    def inflated(self, path: Path) -> Path:
        """Returns a plain copy of a compressed file, and any other file as it is."""
        with opening(path, free_bytes=_FREE_BYTES) as content:
            if not content.is_compressed:
                return path
            with (target := self._place_for(path)).open("wb") as file:
                while chunk := content.read(CHUNK_BYTES):
                    self._count(len(chunk))
                    file.write(chunk)
        return target

    def as_given(self, text: str) -> str:
        """Writes the unpacked files in a message as the user knows them: `run.tar/rank-0.json`."""
        if self.scratch and str(self.scratch.path) in text:
            for target, source in reversed(self._sources.items()):
                text = text.replace(str(target), str(source))
        return text

    def _place_for(self, source: Path) -> Path:
        """The place keeps the names of the source and its folder, which may tell a rank."""
        self.scratch = self.scratch or ScratchFolder()
        if not source.is_relative_to(self.scratch.path):
            self._allowed_bytes += MAX_INFLATION * source.stat().st_size
        folder = self.scratch.path / str(len(self._sources)) / source.resolve().parent.name
        folder.mkdir(parents=True)
        self._sources[folder / source.name] = source
        return folder / source.name

    def _count(self, size_bytes: int, members: int = 0) -> None:
        self._bytes += size_bytes
        self._members += members
        self._check(self._bytes, self._members)

    def _check(self, size_bytes: int, members: int) -> None:
        if members > MAX_MEMBERS:
            raise InputError(f"it is past the limit of {MAX_MEMBERS:,} members; unpack it first")
        if size_bytes > self._allowed_bytes:
            raise InputError(f"it inflates past the limit of {MAX_INFLATION} times its size")
        if size_bytes > MAX_UNPACKED_BYTES:
            limit = f"{MAX_UNPACKED_BYTES // 2**30} GiB"
            raise InputError(f"it unpacks past the limit of {limit}; unpack it first")

    def _members_of(self, archive: Path) -> Iterator[_Member]:
        with opening(archive) as content:
            is_zip = content.read(len(_ZIP_MAGIC[0])) in _ZIP_MAGIC
        return self._zip_members(self.inflated(archive)) if is_zip else _tar_members(archive)

    def _zip_members(self, path: Path) -> Iterator[_Member]:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            # A zip lists its members, so it can be refused before anything is written.
            whole_bytes = sum(
                each.file_size for each in entries if not each.filename.endswith(_CHECKPOINTS)
            )
            self._check(self._bytes + whole_bytes, self._members + len(entries))
            for entry in entries:
                if entry.flag_bits & 1:
                    raise InputError("it is encrypted; unpack it first")
                is_directory = entry.filename.endswith(("/", "\\"))
                is_file = not (is_directory or stat.S_ISLNK(entry.external_attr >> 16))
                opener = functools.partial(archive.open, entry) if is_file else None
                yield _Member(entry.filename, entry.file_size, is_directory, opener)


def _tar_members(path: Path) -> Iterator[_Member]:
    with opening(path, free_bytes=_FREE_BYTES) as content:
        with tarfile.open(fileobj=cast(IO[bytes], content), mode="r|") as archive:
            for entry in archive:
                opener = cast(
                    Callable[[], IO[bytes]], functools.partial(archive.extractfile, entry)
                )
                is_file = entry.isreg()
                yield _Member(
                    entry.name, max(entry.size, 0), entry.isdir(), opener if is_file else None
                )
        while content.read(CHUNK_BYTES):  # a codec's checksum comes last
            pass
