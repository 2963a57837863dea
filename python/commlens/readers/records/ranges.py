"""The named ranges of a record, and the optimizer's steps among them."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from commlens.readers.records.file import index_file, open_record
from commlens.record.column import Integers
from commlens.record.optimizer_steps import rounds_of
from commlens.tables.schemas import OPTIMIZER_SCHEMA, RANGE_SCHEMA


def optimizer_rounds(rank: int, ranges: NDArray[Any]) -> Integers:
    """Finds the last optimizer step of each round, as rows of `OPTIMIZER_SCHEMA`."""
    if not len(ranges):
        return np.zeros((0, len(OPTIMIZER_SCHEMA)), np.int64)
    rounds = rounds_of(ranges)
    return np.stack([np.full(len(rounds.number), rank), *rounds], axis=1)


def ranges_frame(rank: int, ranges: NDArray[Any], names: dict[int, str | None]) -> pl.DataFrame:
    columns = {name: ranges[name].astype(np.int64) for name in list(RANGE_SCHEMA)[1:]}
    name = pl.col("name").replace_strict(names, default=None, return_dtype=pl.String)
    frame = pl.DataFrame(columns).with_columns(name, rank=pl.lit(rank, pl.Int64))
    return frame.select(*RANGE_SCHEMA)


def read_ranges(path: Path) -> pl.DataFrame:
    """Takes a record that no longer changes."""
    record = index_file(open_record(path))
    return ranges_frame(record.header.rank, record.ranges, record.range_names)
