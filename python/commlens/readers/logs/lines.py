"""Finds the few lines of a job's log that matter, however large the log is."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import polars as pl

from commlens.readers.files import chunks_of
from commlens.readers.logs.repeats import SetUpRepeats
from commlens.readers.progress import Tick
from commlens.readers.terminal_text import COLOUR, decoded, plain

# How much of a line is kept on either side of its key. A progress bar can make a line endless.
_REACH = 2**11
# How many lines away a traceback is looked for. Other ranks' output can lie between its lines.
_CONTEXT_LINES = 2**11
QUOTED_CHARACTERS = 300  # of an error's text, which fill a few lines of a terminal
_PREFIX = re.compile(r"\[rank(\d{1,7})\]:", re.ASCII)
# As glog and torchrun write them. A cluster's log collector has other forms, and its own time zone.
_STAMP = re.compile(
    r"(?:\b[EWIF](\d\d?)(\d\d) |\d{4}-(\d\d)-(\d\d)(?:_| (?=[\d:]{8},\d+\] torch)))"
    r"(\d\d):(\d\d):(\d\d)",
    re.ASCII,
)


class Moment(NamedTuple):
    """When a line was printed, as far as a log tells."""

    file: Path
    number: int
    stamp_s: int | None  # only for comparing, as all months are taken to have 31 days


@dataclass
class Line:
    """A line of a log that holds one of the keys, split at that key."""

    file: Path
    number: int
    before: str
    rest: str  # from the key on
    _lines: pl.Series  # of the part of the log around it
    _index: int

    @cached_property
    def rank(self) -> int | None:
        return rank_prefix(self.before)

    @property
    def moment(self) -> Moment:
        return Moment(self.file, self.number, stamp_of(self.before))

    def earlier(self, count: int = _CONTEXT_LINES, *, holding: str = "") -> Iterator[str]:
        """Yields those of the lines before it that hold some text, the nearest first."""
        lines = self._lines[max(self._index - count, 0) : self._index]
        return map(_short, lines.filter(lines.str.contains(holding, literal=True)).reverse())

    def later(self, count: int) -> Iterator[str]:
        return map(_short, self._lines[self._index + 1 : self._index + 1 + count])


Handlers = Mapping[str, Callable[[Line], None]]
"""What to call for a line, by a regular expression without groups that finds it."""


class LogScanner:
    """Streams logs through Polars, so that Python sees only the lines that hold a key.

    `ranks` are those whose prefix, as torch writes it, has been seen anywhere.
    """

    def __init__(self, handlers: Sequence[Handlers]) -> None:
        pairs = [pair for each in handlers for pair in each.items()]
        self._any_key = "|".join(key for key, _ in pairs)
        self._finder = re.compile(self._any_key, re.ASCII)
        self._handlers = [(re.compile(key, re.ASCII), handle) for key, handle in pairs]
        self._handler_of = lru_cache(self._find_handler)
        self._repeats = SetUpRepeats()
        self.ranks: set[int] = set()
        self.matched = 0  # lines that hold a key

    def scan(self, path: Path, tick: Tick) -> None:
        behind, passed = pl.Series(dtype=pl.String), 0
        for text in _whole_lines(path, tick):
            whole = pl.Series([text])
            prefixes = whole.str.extract_all(r"\[rank[0-9]{1,7}\]:")[0].unique()
            self.ranks.update(prefixes.str.strip_chars("[rank]:").cast(pl.Int64))
            fresh = whole.str.split("\n")[0]
            lines = pl.concat([behind, fresh])
            indexes = fresh.str.contains(self._any_key).arg_true()
            self.matched += len(indexes)
            indexes = indexes.filter(~self._repeats.among(fresh.gather(indexes)))
            texts = fresh.gather(indexes).str.replace_all(COLOUR, "")
            keys, first = texts.str.extract_all(self._any_key), len(behind)
            only_keys = keys.list.first().set(keys.list.len() != 1, None)
            for index, line, key in zip(
                *map(pl.Series.to_list, (indexes, texts, only_keys)), strict=True
            ):
                for at, found in self._keys_in(line, key):
                    before, rest = line[max(at - _REACH, 0) : at], line[at : at + _REACH]
                    handle = self._handler_of(found)
                    handle(Line(path, passed + index, before, rest, lines, first + index))
            passed += len(fresh)
            behind = fresh.tail(_CONTEXT_LINES)

    def _keys_in(self, line: str, only_key: str | None) -> Iterable[tuple[int, str]]:
        """Python's search is slow, and nearly every line has one key, which Polars has found."""
        if only_key and self._finder.match(line, at := line.find(only_key)):
            return [(at, only_key)]
        return [(found.start(), found[0]) for found in self._finder.finditer(line)]

    def _find_handler(self, key: str) -> Callable[[Line], None]:
        return next(handle for pattern, handle in self._handlers if pattern.match(key))


def _whole_lines(path: Path, tick: Tick) -> Iterator[str]:
    """Yields a log in parts that each end with a line."""
    rest = b""
    for chunk in chunks_of(path, tick):
        data = rest + chunk
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 or max(len(data) - _REACH, 0)
        yield decoded(data[:end])
        rest = data[end:]
    yield decoded(rest)


def _short(text: str) -> str:
    return plain(text[-_REACH:])


def rank_prefix(before: str) -> int | None:
    """Reads the last `[rankN]:` prefix, since another rank's unfinished line may come first."""
    found = _PREFIX.findall(before)
    return int(found[-1]) if found else None


def stamp_of(text: str) -> int | None:
    if not (found := _STAMP.findall(text)):
        return None
    month, day, hour, minute, second = map(int, filter(None, found[-1]))
    return (((month * 31 + day) * 24 + hour) * 60 + minute) * 60 + second
