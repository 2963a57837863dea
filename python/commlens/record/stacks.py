"""Python call stacks, and which of their frames are the user's."""

import functools
import hashlib
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

_WRAPPER = re.compile(r"^[_<]|wrap|^inner$|^decorat")


class Frame(NamedTuple):
    """One frame of a Python stack."""

    file: str
    line: int
    function: str
    library: str | None  # the file from its package's name on, unless it is the user's
    owner: str | None = None  # the class of a method, where that is known

    @property
    def name(self) -> str:
        """As in "Attention.forward"."""
        return f"{self.owner}.{self.function}" if self.owner else self.function

    @property
    def site(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def short_file(self) -> str:
        return self.library or os.path.basename(self.file)

    @property
    def short_site(self) -> str:
        return f"{self.short_file}:{self.line}"

    @property
    def in_framework(self) -> bool:
        """In an installed package that stands on torch, such as transformers."""
        package = (self.library or "").partition("/")[0].removesuffix(".py")
        is_ours = package in ("", "torch", "commlens", "typing_extensions")
        generated = package.startswith(("<", "torchinductor_"))
        return not (is_ours or generated or package in sys.stdlib_module_names)


@dataclass(frozen=True)
class Stack:
    """A Python call stack. Make one with `stack_of`, so that equal stacks are shared."""

    frames: tuple[Frame, ...]  # the innermost first

    @functools.cached_property
    def texts(self) -> tuple[str, ...]:
        return tuple(f"{frame.site} {frame.function}" for frame in self.frames)

    @functools.cached_property
    def id(self) -> int:
        """A hash of the frames, which is the same in every process, and in an export."""
        places = [(each.file, each.line, each.function, each.library) for each in self.frames]
        return int.from_bytes(hashlib.blake2b(repr(places).encode(), digest_size=7).digest(), "big")

    @functools.cached_property
    def user_frames(self) -> tuple[int, ...]:
        """The positions in `frames` of the user's own code."""
        # Libraries also run code from strings, so that is the user's only in `python -c`.
        outer = [frame.short_file for frame in self.frames[-2:]]
        typed = outer[-1:] == ["<string>"] and not outer[0].startswith("multiprocessing/")
        return tuple(
            place
            for place, frame in enumerate(self.frames)
            if frame.library is None and (typed or frame.file != "<string>")
        )

    @functools.cached_property
    def call_key(self) -> int:
        """The same on any rank, however that was started and wherever its files are."""
        end = self.user_frames[-1] + 1 if self.user_frames else len(self.frames)
        own = [each for each in self.frames[:end] if each.library is None or each.in_framework]
        return hash(tuple((each.short_site, each.function) for each in own or self.frames))

    def has_function(self, *names: str) -> bool:
        return any(frame.function in names for frame in self.frames)

    @property
    def user_site(self) -> str | None:
        return self.frames[self.user_frames[0]].site if self.user_frames else None

    @functools.cached_property
    def where(self) -> str | None:
        """As in "train.py:41 (trainer.evaluate, in accelerate/utils/operations.py:345)"."""
        inner = self.frames[: self.user_frames[0]] if self.user_frames else self.frames
        called = [frame for frame in inner if frame.in_framework]
        named = [frame for frame in called if not _WRAPPER.search(frame.function)] or called
        if not self.user_frames:
            frame = next(iter(named or self.frames), None)
            return frame and f"{frame.short_site} ({frame.function})"
        user = self.frames[self.user_frames[0]].short_site
        if not called:
            return user
        module = named[-1].short_file.removesuffix(".py").removesuffix("/__init__")
        entry = f"{os.path.basename(module)}.{named[-1].function}"
        return f"{user} ({entry}, in {called[0].short_site})"

    def outline(self) -> Iterator[str]:
        """A line a frame, but only the ends of a recursion, or of a run of libraries' frames."""

        def run_of(pair: tuple[int, Frame]) -> Frame | None:
            return pair[1] if pair[0] in self.user_frames else None

        for _, run in itertools.groupby(enumerate(self.frames), run_of):
            texts = [f"{frame.short_site} {frame.function}" for _, frame in run]
            yield from (
                texts if len(texts) < 4 else [texts[0], f"... {len(texts) - 2} more", texts[-1]]
            )


def stack_of(frames: Iterable[Frame]) -> Stack:
    """Ranks mostly have the same stacks, and so share all that is worked out from them."""
    return _shared(tuple(frames))


_shared = functools.lru_cache(maxsize=4096)(Stack)


def library_in(path: str) -> str | None:
    """Returns a library file's path from its package's name on, or None for the user's file."""
    found = re.fullmatch(r".*/(?:(?:site|dist)-packages|lib(?:64)?/python3\.\d+t?)/(.+)", path)
    return found[1] if found else path if path.startswith("<frozen") else None
