"""Opens the files of other tools, plain or gzipped, within limits."""

import codecs
import contextlib
import gzip
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from commlens.errors import InputError

Tick = Callable[[int], None]
"""A callback for the progress bar, which takes how many more bytes were read from disk."""

MAX_INFLATION = 400  # traces deflate to between a 10th and a 40th
# A file that is not streamed takes many times its size once it is decoded.
MAX_WHOLE_BYTES = 256 * 2**20
# Each list or dict takes some 100 bytes once it is decoded, and in a real file at least 20 before.
MAX_CONTAINERS, _FREE_CONTAINERS, _BYTES_PER_CONTAINER = 10_000_000, 500_000, 8
_FREELY_INFLATED = 4 * 2**20  # so little is harmless, however well it was compressed
_CHUNK_BYTES = 2**20  # large enough that Python's cost for each chunk doesn't show
_GZIP = b"\x1f\x8b"


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file's name into what goes wrong with it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path} can't be used: {error}") from error
    except EOFError as error:
        raise InputError(f"{path} can't be used: it is truncated") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} can't be used: its gzip data is damaged ({error})") from error
    except RecursionError as error:
        raise InputError(f"{path} can't be used: it is nested too deeply") from error
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}") from error


def chunks_of(
    path: Path, tick: Tick | None = None, size: int = _CHUNK_BYTES
) -> Generator[bytes, None, None]:
    """Yields a file's content in chunks, inflated if it is gzipped."""
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        total = position = 0
        while chunk := source.read(size):
            first, total = total == 0, total + len(chunk)
            if tick:
                tick(file.tell() - position)
            position = file.tell()
            if total > max(_FREELY_INFLATED, MAX_INFLATION * position):
                raise InputError(f"it inflates past the limit of {MAX_INFLATION} times its size")
            yield chunk.removeprefix(codecs.BOM_UTF8) if first else chunk


def whole_content(path: Path, tick: Tick | None = None) -> bytearray:
    """Reads a file that can't be streamed, within the limit for those."""
    data = bytearray()
    for chunk in chunks_of(path, tick):
        data += chunk
        if len(data) > MAX_WHOLE_BYTES:
            raise InputError(f"it is past the limit of {MAX_WHOLE_BYTES // 2**20} MiB")
    return data


def refuse_utf16(start: bytes | bytearray) -> None:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError("it is UTF-16; save it as UTF-8")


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
