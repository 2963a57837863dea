"""The phases of a record's steps, and the summary of each."""

import numpy as np
import polars as pl

from commlens.record import layout
from commlens.record.image import markers_of
from commlens.record.layout import Image, MarkerKind


def read_phases(rank: int, image: Image) -> pl.DataFrame:
    cells = markers_of(image, MarkerKind.PHASE).view(layout.PHASE)[:, 0]
    cells = cells[cells["phase"] < len(layout.PHASES)]
    names = "optimizer_step", "thread", "start_ns", "end_ns", "device_start_ns", "device_end_ns"
    columns = {
        "rank": np.full(len(cells), rank, np.int64),
        "phase": pl.Series(layout.PHASES).gather(cells["phase"].astype(np.int64)),
        **{name: cells[name].astype(np.int64) for name in names},
        "implied": cells["implied"] != 0,
    }
    on_device = pl.col("^device_.*$").replace(0, None)
    return pl.DataFrame(columns).with_columns(on_device).sort("start_ns", maintain_order=True)


def read_summaries(rank: int, image: Image) -> pl.DataFrame:
    """The record has sums from the start of the run, so a step's share needs the one before it."""
    cells = markers_of(image, MarkerKind.SUMMARY).view(layout.SUMMARY)[:, 0]
    names = "optimizer", "end_ns", "updated_bytes", "events", "bytes", "reduced_bytes", "blocked_ns"
    columns = {
        "rank": np.full(len(cells), rank, np.int64),
        "optimizer_step": layout.NUMBER.of(cells["stamp"]),
        **{name: cells[name].astype(np.int64) for name in names},
    }
    step, sums = pl.col("optimizer_step"), pl.col(names[3:])
    return (
        pl.DataFrame(columns)
        .sort(step)
        .with_columns(pl.col("updated_bytes", "blocked_ns").replace(-1, None))
        .with_columns(pl.when(step == 0).then(sums).when(step.diff() == 1).then(sums.diff()))
        .with_columns(pl.col("events") % 2**32)
    )
