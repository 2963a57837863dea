"""Events as JSON Lines."""

from typing import BinaryIO

import polars as pl

from commlens.tables import Tables

_BATCH_VALUES = 2_000_000


def write_jsonl(tables: Tables, file: BinaryIO) -> None:
    """In batches, since each event repeats its shapes, and there may be thousands."""
    shapes = pl.col("input_shapes").list.len() + pl.col("output_shapes").list.len()
    splits = pl.col("input_splits").list.len().fill_null(0) * 2
    widest = tables.calls.select((shapes + splits).max()).item() or 0
    batch = max(_BATCH_VALUES // (widest + 32), 1)
    for first in range(0, len(tables.launches), batch):
        file.write(tables.events(rows=slice(first, first + batch)).write_ndjson().encode())
