"""Tables of sums, and sketches of distributions, that can be added up across windows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Floats, Groups, Integers, stable_order, tally

_DROPPED_BITS = 44  # of a float's 52: what is left, centred, is within 1/512 of it
_LEAST_PENDING = 200_000  # rows, below which adding up costs more in calls than it saves in memory


@dataclass(frozen=True)
class Sums:
    """A table of totals with a row per key. A value whose name begins with `max_` is a maximum."""

    keys: dict[str, Integers]
    values: dict[str, Floats]

    def __len__(self) -> int:
        return len(next(iter(self.keys.values())))

    def frame(self) -> pl.DataFrame:
        return pl.DataFrame(self.keys | self.values)


class SumAccumulator:
    """Adds up `Sums` of one kind, in memory that follows their distinct keys."""

    def __init__(self) -> None:
        self._parts: list[Sums] = []
        self._rows = 0

    def add(self, sums: Sums) -> None:
        self._parts.append(sums)
        self._rows += len(sums)
        if len(self._parts) > 1 and self._rows > max(_LEAST_PENDING, 2 * len(self._parts[0])):
            self.total()

    def total(self) -> Sums:
        parts, first = self._parts, self._parts[0]
        if len(parts) > 1:
            keys = {
                name: np.concatenate([each.keys[name] for each in parts]) for name in first.keys
            }
            groups = Groups.of(*keys.values())
            values = {
                name: (groups.max if name.startswith("max_") else groups.sum)(
                    np.concatenate([each.values[name] for each in parts])
                )
                for name in first.values
            }
            self._parts = [Sums({name: key[groups.firsts] for name, key in keys.items()}, values)]
            self._rows = len(self._parts[0])
        return self._parts[0]


def sketch(
    keys: dict[str, Integers],
    key_row: Integers,
    values: Floats,
    wanted: Flags | bool = True,
    *,
    exact: bool,
) -> Sums:
    """How often each wanted value occurs, under the keys in its `key_row`. None may be negative."""
    rows = np.flatnonzero(wanted & (values >= 0))
    key_row, bits = key_row.take(rows), np.abs(values.take(rows)).view(np.int64)
    weights = np.ones(len(rows) * exact)
    if len(rows) and not exact:
        kinds = Groups.of(*keys.values())
        bits >>= _DROPPED_BITS
        low, span = bits.min(), np.ptp(bits) + 1
        bits += (kinds.ids * span - low).take(key_row)
        cells, counts = tally(bits)
        key_row, bits = kinds.firsts[cells // span], cells % span + low
        bits = np.where(bits > 0, (2 * bits + 1) << (_DROPPED_BITS - 1), 0)
        weights = counts.astype(np.float64)
    columns = {name: key[key_row] for name, key in keys.items()}
    return Sums(columns | {"bits": bits}, {"weight": weights})


def quantiles(sketched: Sums, rows: pl.DataFrame, shares: Sequence[float]) -> Floats:
    """By `row` and share; NaN for a row without values. `rows` gives the row of each key."""
    keys = {name: key for name, key in sketched.keys.items() if name != "bits"}
    distinct = Groups.of(*keys.values())
    found = pl.DataFrame({name: key[distinct.firsts] for name, key in keys.items()})
    found = found.join(rows.unique(list(keys)), on=list(keys), how="left", maintain_order="left")
    count = int(rows["row"].to_numpy().max(initial=-1)) + 1
    row = found["row"].fill_null(count).to_numpy()[distinct.ids]

    order = np.argsort(sketched.keys["bits"])
    order = order[stable_order(row[order])]
    values = np.append(sketched.keys["bits"][order].view(np.float64), np.nan)
    passed = np.cumsum(sketched.values["weight"][order])
    sizes = np.bincount(row, sketched.values["weight"], count + 1)[:count, None]
    position = np.cumsum(sizes)[:, None] - sizes + (sizes - 1) * np.array(shares)
    low, high = (values[passed.searchsorted(at(position), "right")] for at in (np.floor, np.ceil))
    return np.where(sizes > 0, low + (high - low) * (position % 1), np.nan)
