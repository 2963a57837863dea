"""Events as JSON Lines, CSV or Parquet."""

import itertools
from collections.abc import Iterator
from typing import BinaryIO

import polars as pl
from polars.io.plugins import register_io_source

from commlens.tables.job import Tables
from commlens.tables.schemas import FIELDS
from commlens.views.text import printable, printable_json

# These keep an export within 500 MiB, however wide its rows.
_READ_EVENTS, _BATCH_VALUES = 40_000, 125_000
_BATCHES_IN_GROUP = 24  # so that a row group of Parquet is large enough to compress well
_FORMULA = ("=", "+", "-", "@")


def write_jsonl(tables: Tables, file: BinaryIO) -> None:
    for events in _batches(tables):
        file.write(printable_json(events.write_ndjson()).encode())


def write_csv(tables: Tables, file: BinaryIO) -> None:
    """Lists are written as JSON, and text so that neither a spreadsheet nor a terminal obeys it."""
    file.write(f"{','.join(FIELDS)}\n".encode())
    for events in _batches(tables):
        cells = [_csv_cells(column) for column in events.iter_columns()]
        file.write(events.select(cells).write_csv(include_header=False).encode())


def write_parquet(tables: Tables, file: BinaryIO) -> None:
    batches = _batches(tables)
    first = next(batches)
    source = register_io_source(lambda *_: itertools.chain([first], batches), schema=first.schema)
    # The description of every row group stays in memory until the end.
    rows = _BATCHES_IN_GROUP * max(len(first), 1)
    source.sink_parquet(file, row_group_size=rows, statistics=False)


def _batches(tables: Tables) -> Iterator[pl.DataFrame]:
    return itertools.chain.from_iterable(map(_batches_of_world, (tables, *tables.other_worlds)))


def _batches_of_world(tables: Tables) -> Iterator[pl.DataFrame]:
    """Each event repeats its stack and its shapes, and there may be thousands."""
    shapes = pl.col("input_shapes").list.len() + pl.col("output_shapes").list.len()
    splits = pl.col("input_splits").list.len().fill_null(0) * 2
    widest = tables.calls.select((shapes + splits).max()).item() or 0
    # A frame's text is as long as several numbers.
    widest += 8 * max((len(stack.frames) for stack in tables.stacks.values()), default=0)
    batch = max(_BATCH_VALUES // (widest + 32), 1)
    for some in tables.in_batches(_READ_EVENTS):
        for first in range(0, max(len(some.launches), 1), batch):
            yield some.events(rows=slice(first, first + batch))


def _csv_cells(column: pl.Series) -> pl.Expr:
    cells = pl.col(column.name)
    if column.dtype == pl.List:
        as_json = pl.struct(v=cells).struct.json_encode().str.slice(5).str.strip_suffix("}")
        return pl.when(cells.is_not_null()).then(as_json).alias(column.name)
    if column.dtype == pl.String:
        texts = column.drop_nulls().unique()
        return cells.replace({text: _inert(text) for text in texts}) if len(texts) else cells
    return cells


def _inert(text: str) -> str:
    return "'" * text.lstrip().startswith(_FORMULA) + printable(text)
