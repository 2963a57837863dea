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
        return cls(values.astype(np.int64, copy=False), np.ones(len(values), np.bool_))

    @classmethod
    def null(cls, length: int) -> "Column":
        return cls(np.zeros(length, np.int64), np.zeros(length, np.bool_))

    def take(self, rows: NDArray[Any]) -> "Column":
        return Column(self.values[rows], self.valid[rows])

    def put(self, rows: NDArray[Any], values: NDArray[Any] | int) -> None:
        self.values[rows] = values
        self.valid[rows] = True
