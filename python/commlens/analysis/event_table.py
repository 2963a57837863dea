"""A timeline as a table with names in it, for those that show or repeat single events."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from commlens.analysis.ops.clocks import Clock, Reading, describe_clocks
from commlens.analysis.pipeline import Pipeline
from commlens.analysis.timeline.building import Timeline
from commlens.record.column import Column
from commlens.tables.job import Tables
from commlens.tables.store import NO_BOUND, frame_of_launches
from commlens.workers import InTurn

_FIELDS = [
    *["process", "number", "call", "rank", "op", "backend", "dtype", "bytes", "group_id", "group"],
    *["group_size", "seq", "peer", "root", "status", "timing", "async_op", "site", "region"],
    *["user_site", "purpose", "module", "where"],
]
# With names an event takes 2 KB, so a window takes about 50 MB.
_WINDOW_EVENTS, _EVENTS_PER_PROCESS = 24_000, 16
_TRANSFERS = ("moved", "arrival", "duration_s", "wait_s", "queue_s", "transfer_s", "busbw")


def in_one_window(tables: Tables) -> Pipeline:
    """With one window, however long the run."""
    return Pipeline(tables, window_events=NO_BOUND)


def event_table(analysis: Pipeline, timeline: Timeline) -> pl.DataFrame:
    """`index` is the row, which `late` refers to. Times without `_ns` are seconds on one clock."""
    events, matches, transfers = timeline.ops.events, timeline.ops.matches, timeline.ops.transfers
    seen_ns = pl.Series([process.seen_ns for process in analysis.tables.processes], dtype=pl.Int64)
    seen = Column(seen_ns.fill_null(0).to_numpy(), seen_ns.is_not_null().to_numpy())
    integers = {
        "index": np.arange(len(events)),
        "operation": np.where(matches.numbered, matches.operations.ids, -1),
        "match": np.where(matches.matched, matches.operations.ids, -1),
        "late": np.where(matches.matched, transfers.late, -1),
        "operation_bytes": transfers.bytes,
        "step": timeline.ops.step if analysis.steps.found else np.full(len(events), -1),
    }
    floats = {
        **timeline.ops.times._asdict(),
        **{name: getattr(transfers, name) for name in _TRANSFERS},
        "held_from": timeline.waits.from_s,
        "held_to": timeline.waits.to_s,
        "for_peers_s": timeline.waits.for_peers_s,
        "seen": timeline.ops.clocks.align(analysis.arrays.clocks, seen)[0][events.process_index],
    }
    return (
        analysis.tables.with_events(frame_of_launches(events.launches))
        .events(_FIELDS)
        .hstack(pl.DataFrame(integers).select(pl.when(pl.all() >= 0).then(pl.all())))
        .hstack(pl.DataFrame(floats, nan_to_null=True))
        .with_columns(own=timeline.ops.own)
    )


class EventTables:
    """A run's, window by window. The rows that aren't `own` are in another window too."""

    def __init__(self, tables: Tables) -> None:
        size = max(_WINDOW_EVENTS, _EVENTS_PER_PROCESS * len(tables.processes))
        self.analysis = Pipeline(tables, InTurn(), size)
        self._readings: list[Reading] = []

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return map(self._table, range(len(self.analysis.windows)))

    def _table(self, window: int) -> pl.DataFrame:
        timeline = self.analysis.timeline(window)
        self._readings += timeline.ops.clocks.readings()
        return event_table(self.analysis, timeline)

    def clocks(self) -> tuple[Clock, ...]:
        """Of the windows that have been read."""
        return describe_clocks(self.analysis.arrays, self._readings)
