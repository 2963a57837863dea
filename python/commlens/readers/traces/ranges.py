"""The named ranges of a trace that tell its steps, and the optimizer's among them."""

import sys
from typing import Any

import numpy as np
import polars as pl

from commlens.readers.traces.file import Trace
from commlens.tables.ranges import OPTIMIZER
from commlens.tables.schemas import OPTIMIZER_SCHEMA, RANGE_SCHEMA


def ranges_of(trace: Trace, rank: int) -> dict[str, Any]:
    """Lists the ranges as they ended, each with how many `backward` nodes had run by then."""
    spans = sorted(trace.ranges, key=lambda span: span.end_us)
    return {
        "rank": np.full(len(spans), rank),
        "name": [sys.intern(span.name) for span in spans],
        "thread": [None] * len(spans),
        "start_ns": np.array([trace.ns(span.start_us) for span in spans], np.int64),
        "end_ns": np.array([trace.ns(span.end_us) for span in spans], np.int64),
        "backward": np.sort(trace.backward_us[::2]).searchsorted([span.end_us for span in spans]),
    }


def ranges_frame(columns: dict[str, Any]) -> pl.DataFrame:
    return pl.DataFrame(columns, RANGE_SCHEMA | {"backward": pl.Int64()})


def optimizer_rounds(ranges: pl.DataFrame) -> pl.DataFrame:
    """Takes a process's cycles one after the other. Only its class tells an optimizer apart."""
    steps = ranges.filter(pl.col("name").str.starts_with(OPTIMIZER))
    inner = pl.col("start_ns") >= pl.col("start_ns").shift(-1)
    opens = (pl.col("backward").diff() != 0).fill_null(True) | (pl.col("backward").max() == 0)
    return (
        steps.filter(~inner.fill_null(False))
        .with_columns(round=opens.cum_sum(), optimizer=pl.col("name").rank("dense"))
        .unique("round", keep="last", maintain_order=True)
        .select(*OPTIMIZER_SCHEMA)
        .cast(OPTIMIZER_SCHEMA)
    )
