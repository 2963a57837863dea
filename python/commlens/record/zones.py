"""Says where in a file the events of some numbers are, so that they can be read alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlens.record import layout
from commlens.record.column import Integers

# Shorter zones would make the index large, and longer ones would read much that is not wanted.
_LEAST_CELLS, _MOST_CELLS = 16, 256
LONGEST_STRIDE = 64  # events from one entry of a sparse index to the next


class Zones(NamedTuple):
    """The lowest and highest number in each run of `length` cells."""

    length: int
    lows: Integers
    highs: Integers

    @staticmethod
    def length_for(cells: int) -> int:
        return min(max(cells // 64, _LEAST_CELLS), _MOST_CELLS)

    @classmethod
    def joined(cls, parts: Sequence["Zones"]) -> "Zones":
        lengths, lows, highs = zip(*parts, strict=True)
        return cls(lengths[0], np.concatenate(lows), np.concatenate(highs))

    @classmethod
    def of(cls, stamps: layout.Words, counted: NDArray[np.bool_], length: int) -> "Zones":
        firsts = np.arange(0, len(stamps), length)
        lows = np.minimum.reduceat(np.where(counted, stamps, ~np.uint64(0)), firsts)
        highs = np.maximum.reduceat(stamps * counted, firsts)
        return cls(length, layout.NUMBER.of(lows), layout.NUMBER.of(highs))

    def spans(self, low: int, high: int) -> list[tuple[int, int]]:
        """The first cell and the count of each run of cells that may hold such numbers."""
        spans: list[tuple[int, int]] = []
        for first in (
            np.flatnonzero((self.lows < high) & (self.highs >= low)) * self.length
        ).tolist():
            if spans and sum(spans[-1]) == first:
                spans[-1] = spans[-1][0], spans[-1][1] + self.length
            else:
                spans.append((first, self.length))
        return spans
