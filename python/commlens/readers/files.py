"""Opens the files of other tools, plain or compressed, within limits."""

import codecs
import contextlib
import io
import itertools
import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from xopen import xopen

from commlens.errors import InputError, unusable
from commlens.readers.progress import Tick

MAX_INFLATION = 400  # gzip takes traces to between a 10th and a 40th, and xz to half of that
# A file that is not streamed takes many times its size once it is decoded.
MAX_WHOLE_BYTES = 256 * 2**20
# Each list or dict takes some 100 bytes once it is decoded, and in a real file at least 20 before.
MAX_CONTAINERS, _FREE_CONTAINERS, _BYTES_PER_CONTAINER = 10_000_000, 500_000, 8
_FREELY_INFLATED = 32 * 2**20  # so little is harmless, however well it was compressed
CHUNK_BYTES = 2**20  # large enough that Python's cost for each chunk doesn't show
_COMPRESSED_NAME = re.compile(r"\.(gz|bz2|xz|zstd?)$")


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file's name into what goes wrong with it."""
    try:
        yield
    except InputError as error:
        raise InputError(unusable(path, str(error))) from error
    except RecursionError as error:
        raise InputError(unusable(path, "it is nested too deeply")) from error
    except EOFError as error:
        raise InputError(unusable(path, "it is truncated")) from error
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror or error}") from error


class _SmallReads(io.BufferedReader):
    """Keeps a codec from reading far ahead, so that the position tells how much it has used."""

    def readinto(self, buffer: Any, /) -> int:
        return super().readinto(memoryview(buffer)[: _FREELY_INFLATED // MAX_INFLATION])


class Content:
    """The bytes of an open file, inflated if it is compressed with gzip, bzip2, xz or zstd."""

    def __init__(self, file: BinaryIO, tick: Tick | None, free_bytes: int) -> None:
        self._file, self._tick, self._free_bytes = file, tick, free_bytes
        self._source = xopen(file, "rb", threads=0)
        self._inflated = self._position = 0
        self.is_compressed = self._source is not file

    def read(self, size: int) -> bytes:
        try:
            data = self._source.read(size)
        except Exception as error:  # each codec has an error class of its own
            if isinstance(error, EOFError | MemoryError) or getattr(error, "errno", None):
                raise
            raise InputError(f"its compressed data is damaged ({error})") from error
        position = self._file.tell()
        if self._tick:
            self._tick(position - self._position)
        self._inflated, self._position = self._inflated + len(data), position
        if self._inflated > max(self._free_bytes, MAX_INFLATION * position):
            raise InputError(f"it inflates past the limit of {MAX_INFLATION} times its size")
        return data


@contextlib.contextmanager
def opening(
    path: Path, tick: Tick | None = None, free_bytes: int = _FREELY_INFLATED
) -> Iterator[Content]:
    """Opens a file as `Content`. The limit of inflation holds from `free_bytes` on."""
    # xopen would trust a name, and browsers inflate a download without renaming it.
    with path.open("rb", buffering=0) as named:
        yield Content(_SmallReads(io.FileIO(named.fileno(), closefd=False)), tick, free_bytes)


def chunks_of(
    path: Path, tick: Tick | None = None, size: int = CHUNK_BYTES
) -> Generator[bytes, None, None]:
    """Yields a file's content in chunks, with text as UTF-8 without a byte order mark."""
    with opening(path, tick) as content:
        first = content.read(size)
        chunks = itertools.chain([first], iter(lambda: content.read(size), b""))
        if (encoding := json.detect_encoding(first)).startswith("utf-16"):
            yield from map(str.encode, codecs.iterdecode(chunks, encoding, "replace"))
        elif first:
            yield next(chunks).removeprefix(codecs.BOM_UTF8)
            yield from chunks


def plain_name(path: Path) -> str:
    """Returns the name that a file had before it was compressed."""
    return _COMPRESSED_NAME.sub("", path.name)


def whole_content(path: Path, tick: Tick | None = None) -> bytearray:
    """Reads a file that can't be streamed, within the limit for those."""
    data = bytearray()
    for chunk in chunks_of(path, tick):
        data += chunk
        if len(data) > MAX_WHOLE_BYTES:
            raise InputError(f"it is past the limit of {MAX_WHOLE_BYTES // 2**20} MiB")
    return data


def check_containers(data: bytes | bytearray, openers: bytes) -> None:
    """Refuses data that is little but lists and dicts, each of which opens with one such byte."""
    if len(data) > _FREE_CONTAINERS:
        limit = min(_FREE_CONTAINERS + len(data) // _BYTES_PER_CONTAINER, MAX_CONTAINERS)
        if sum(map(data.count, openers)) > limit:
            raise InputError(f"it holds more than the limit of {limit:,} lists and dicts")


def rank_in_name(path: Path) -> int | None:
    """Finds a rank in a path such as `rank-3.json`, `rank3/trace.json` or `trace_rank_3`."""
    for name in (path.name, path.parent.name):
        if found := re.search(r"rank[-_ =]?(\d{1,7})(?!\d)", name, re.IGNORECASE):
            return int(found[1])
    return None
