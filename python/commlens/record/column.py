"""An array of integers with nulls, which needs no Polars."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Column(NamedTuple):
    """Integers, some of which may be null."""

    values: Integers
    valid: NDArray[np.bool_]

    @classmethod
    def full(cls, values: NDArray[Any]) -> "Column":
        return cls(values.astype(np.int64, copy=False), np.broadcast_to(True, len(values)))

    @classmethod
    def of_codes(cls, values: NDArray[Any]) -> "Column":
        """For what is only compared or looked up, and so can stay in a byte."""
        return cls(values, np.broadcast_to(True, len(values)))

    @classmethod
    def null(cls, length: int, *, writable: bool = True) -> "Column":
        if not writable:
            return cls(np.broadcast_to(np.int64(0), length), np.broadcast_to(False, length))
        return cls(np.zeros(length, np.int64), np.zeros(length, np.bool_))

    def take(self, rows: NDArray[Any]) -> "Column":
        return Column(self.values[rows], self.valid[rows])

    def put(self, rows: NDArray[Any], values: NDArray[Any] | int) -> None:
        self.values[rows] = values
        if self.valid.flags.writeable:  # else all are valid already
            self.valid[rows] = True
