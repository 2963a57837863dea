"""Finds the few lines of a job's log that tell of a timeout, however large the log is."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from commlens.readers.files import Tick, chunks_of

_CHUNK_BYTES = 2**22  # each key is searched for once in a chunk, so chunks are large
# How much of a line is kept on either side of its key. A progress bar can make a line endless.
_REACH_BYTES = 2**11
# How far back a traceback is looked for. Other ranks' output can lie between its lines.
_BEHIND_BYTES = 2**18
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
_PREFIX = re.compile(rb"\[rank(\d{1,7})\]:")


class Line(NamedTuple):
    """A line of a log that holds one of the keys, split at that key."""

    key: bytes
    before: bytes
    rest: bytes  # from the key on
    text: bytes  # the part of the log around it...
    at: int  # ...and where in that the key is


class LogScanner:
    """Streams logs, and searches them for some keys as plain bytes, which is fast.

    `ranks` are those whose prefix, as torch writes it, has been seen anywhere.
    """

    def __init__(self, keys: tuple[bytes, ...]) -> None:
        self._keys = keys
        self.ranks: set[int] = set()

    def lines(self, path: Path, tick: Tick) -> Iterator[Line]:
        """Yields the lines that hold one of the keys, in their order."""
        behind = rest = b""
        for chunk in chunks_of(path, tick, _CHUNK_BYTES):
            text = rest + chunk
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 or len(text)
            text, rest = text[:end], text[end:]
            yield from self._within(behind, text := _plain(text))
            behind = (behind + text[-_BEHIND_BYTES:])[-_BEHIND_BYTES:]
        yield from self._within(behind, _plain(rest))

    def _within(self, behind: bytes, fresh: bytes) -> Iterator[Line]:
        self.ranks.update(map(int, set(_PREFIX.findall(fresh))))
        keys = [key for key in self._keys if key in fresh]
        if not keys:
            return
        text, found = behind + fresh, []
        for key in keys:
            at = text.find(key, len(behind))
            while at >= 0:
                found.append((at, key))
                at = text.find(key, at + len(key))
        for at, key in sorted(found):
            first = text.rfind(b"\n", max(at - _REACH_BYTES, 0), at) + 1 or max(
                at - _REACH_BYTES, 0
            )
            last = text.find(b"\n", at, at + _REACH_BYTES)
            yield Line(
                key, text[first:at], text[at : at + _REACH_BYTES if last < 0 else last], text, at
            )


def _plain(text: bytes) -> bytes:
    """Undoes what a terminal or a web page did to a log. A test for one byte is the quickest."""
    text = text.replace(_NO_BREAK_SPACE, b" ") if _NO_BREAK_SPACE[:1] in text else text
    text = _COLOUR.sub(b"", text) if b"\x1b" in text else text
    return text.replace(b"\r", b"\n") if b"\r" in text else text


def rank_prefix(before: bytes) -> int | None:
    """Reads the last `[rankN]:` prefix, since another rank's unfinished line may come first."""
    found = _PREFIX.match(before, max(before.rfind(b"[rank"), 0))
    return int(found[1]) if found else None
