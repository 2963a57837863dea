"""All ranks on one clock, in the JSON trace format that Perfetto and chrome://tracing open."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np
import polars as pl

from commlens.analysis.ops.clocks import Clock
from commlens.tables.ops import DIRECTION
from commlens.views.text import printable_json

_BATCH_ROWS = 2500  # that are turned into text at a time, to bound the memory
_THREAD = ["process", "track", "lane"]
_FIRST_TID = 2**24  # above any pid
_ARROWS = 8  # from one late rank, to those that waited longest
_ARROW_WAIT_NS = 100_000  # a shorter wait is within the clocks' error
_ARGS = ["seq", "peer", "root", "bytes", "dtype", "site", "region", "step", "status", "timing"]
_ARGS += ["user_site", "purpose", "module"]
_ARGS += ["wait_s", "queue_s", "transfer_s"]


def write_perfetto(
    windows: Iterable[pl.DataFrame], clocks: Callable[[], Iterable[Clock]], file: BinaryIO
) -> None:
    """Takes `event_table`s of a run's windows, in order. `clocks` is called after the last."""
    file.write(b'{"writtenBy":"commlens","displayTimeUnit":"ns","traceEvents":[')
    separator = b"\n"
    for frame in _rows(windows, clocks):
        for rows in frame.iter_slices(_BATCH_ROWS):
            text = printable_json(rows.write_ndjson()).rstrip().replace("\n", ",\n")
            file.write(separator + text.encode())
            separator = b",\n"
    file.write(b"\n]}\n")


def _rows(
    windows: Iterable[pl.DataFrame], clocks: Callable[[], Iterable[Clock]]
) -> Iterator[pl.DataFrame]:
    drawing = _Drawing()
    # No variable holds a window while the next one is made.
    yield from itertools.chain.from_iterable(map(drawing.add, windows))
    yield from _names(drawing.tracks.with_columns(pid=pl.col("process") + 1), clocks())


class _Drawing:
    """What one window's rows need to know of the earlier ones."""

    def __init__(self) -> None:
        schema = dict.fromkeys(_THREAD, pl.Int64) | {"track": pl.String, "tid": pl.Int64}
        self.tracks = pl.DataFrame(schema=schema)
        self._origin_s: float | None = None
        self._earlier: pl.DataFrame | None = None
        self._first_id = 0

    def add(self, window: pl.DataFrame) -> Iterator[pl.DataFrame]:
        if (own := window.filter("own")).is_empty():
            return
        if self._origin_s is None:
            self._origin_s = own.select(pl.min("begin")).item()
        placed = self._on_tracks(_placed(own, self._origin_s or 0, self._earlier))
        yield from _slices(placed)

        # An arrow is drawn with the later of its ends, which may be one window after the other.
        placed = placed.select(*_THREAD, "number", "pid", "tid", "from_ns", "to_ns", "met_ns")
        both = [placed.with_columns(new=True), *([] if self._earlier is None else [self._earlier])]
        ends = window.select("process", "number", "index", "match", "op", "late")
        yield from _arrows(ends.join(pl.concat(both), ["process", "number"]), self._first_id)
        self._earlier = placed.with_columns(new=False)
        self._first_id += 2 * len(window)

    def _on_tracks(self, placed: pl.DataFrame) -> pl.DataFrame:
        """Perfetto takes pid 0 for the idle process, and a tid for one thread in any process."""
        used = placed.select(_THREAD).unique(maintain_order=True)
        if len(fresh := used.join(self.tracks, _THREAD, "anti")):
            tid = pl.int_range(pl.len(), dtype=pl.Int64) + len(self.tracks) + _FIRST_TID
            self.tracks = pl.concat([self.tracks, fresh.with_columns(tid=tid)])
        placed = placed.join(self.tracks, _THREAD, maintain_order="left")
        return placed.with_columns(pid=pl.col("process") + 1)


def _placed(events: pl.DataFrame, origin_s: float, earlier: pl.DataFrame | None) -> pl.DataFrame:
    """In whole nanoseconds, so that parts nest. An op that never ended lasts as its rank did."""

    def ns(seconds: pl.Expr) -> pl.Expr:
        return ((seconds - origin_s) * 1e9).round().cast(pl.Int64, strict=False)

    last = pl.max_horizontal("begin", "end", "seen").max()
    pending = pl.when(pl.col("status") == "pending").then(pl.coalesce("seen", last))
    events = events.with_columns(
        from_ns=ns(pl.col("begin")).fill_null(0),
        to_ns=ns(pl.max_horizontal(pl.coalesce("end", pending), "begin")).fill_null(0),
        track=pl.concat_str(
            pl.col("group").fill_null("unknown group"), DIRECTION, separator=" ", ignore_nulls=True
        ),
    )
    met_ns = ns(pl.col("arrival")).clip("from_ns", "to_ns")
    queued_ns = (pl.col("queue_s") * 1e9).round().cast(pl.Int64, strict=False)
    events = events.with_columns(met_ns=met_ns, moving_ns=(met_ns + queued_ns).clip(None, "to_ns"))
    events = events.sort("process", "track", "from_ns")
    spans = events.select("process", "track", "from_ns", "to_ns", lane=pl.lit(-1, pl.Int64))
    if earlier is not None:
        lasts = earlier.group_by(_THREAD).agg(pl.max("from_ns", "to_ns")).select(spans.columns)
        spans = pl.concat([lasts, spans]).sort("process", "track", maintain_order=True)
    return events.with_columns(lane=_lanes(spans)[spans["lane"].to_numpy() < 0])


def _lanes(spans: pl.DataFrame) -> np.ndarray:
    """Slices of one track must nest, so ops in flight together get tracks side by side.

    Those that have a `lane` already are an earlier window's.
    """
    reach_ns = pl.col("to_ns").cum_max().shift().over("process", "track")
    continues = (pl.col("from_ns") < reach_ns) | (
        pl.col("lane").shift().over("process", "track") >= 0
    )
    bursts = spans.select(
        "from_ns",
        "to_ns",
        "lane",
        row=pl.int_range(pl.len()),
        burst=(~continues).fill_null(True).cum_sum(),
    )
    lanes, current, count = np.zeros(len(spans), np.int64), None, 0
    busy: list[tuple[int, int]] = []
    for from_ns, to_ns, lane, row, burst in bursts.filter(pl.len().over("burst") > 1).iter_rows():
        if burst != current:
            current, busy, count = burst, [], 0
        if lane < 0:
            lane = heapq.heappop(busy)[1] if busy and busy[0][0] <= from_ns else count
        lanes[row], count = lane, max(count, lane + 1)
        heapq.heappush(busy, (to_ns, lane))
    return lanes


def _names(events: pl.DataFrame, clocks: Iterable[Clock]) -> Iterator[pl.DataFrame]:
    adrift = [clock.rank for clock in clocks if clock.offset_s is None]
    note = pl.when(pl.col("process").is_in(adrift)).then(pl.lit(" (clock not aligned)"))
    name = pl.concat_str(pl.lit("rank "), "process", note, ignore_nulls=True)
    ranks, threads = (events.unique(key, maintain_order=True) for key in ("pid", "tid"))
    lane = pl.when(pl.col("lane") > 0).then(pl.format(" ({})", pl.col("lane") + 1))
    for frame, kind, args in (
        (ranks, "process_name", pl.struct(name=name)),
        (ranks, "process_sort_index", pl.struct(sort_index="process")),
        (threads, "thread_name", pl.struct(name=pl.concat_str("track", lane, ignore_nulls=True))),
    ):
        yield frame.select("pid", "tid", ph=pl.lit("M"), name=pl.lit(kind), args=args)


def _slices(events: pl.DataFrame) -> Iterator[pl.DataFrame]:
    def slices(name: pl.Expr, start: str, end: str, kind: str) -> list[pl.Expr]:
        times = (
            (pl.col(start) / 1e3).alias("ts"),
            ((pl.col(end) - pl.col(start)) / 1e3).alias("dur"),
        )
        labels = pl.lit("X").alias("ph"), name.alias("name"), pl.lit(kind).alias("cat")
        return [*labels, pl.col("pid", "tid"), *times]

    yield events.select(*slices(pl.col("op"), "from_ns", "to_ns", "op"), args=pl.struct(_ARGS))
    for part, start, end in (
        ("wait", "from_ns", "met_ns"),
        ("queue", "met_ns", "moving_ns"),
        ("transfer", "moving_ns", "to_ns"),
    ):
        yield events.filter(pl.col(end) > pl.col(start)).select(
            slices(pl.lit(part), start, end, "part")
        )


def _arrows(ends: pl.DataFrame, first_id: int) -> Iterator[pl.DataFrame]:
    waited_ns = pl.col("met_ns") - pl.col("from_ns")
    waiters = ends.filter(waited_ns >= _ARROW_WAIT_NS, pl.col("op") != "recv")
    waiters = waiters.filter(waited_ns.rank("ordinal", descending=True).over("late") <= _ARROWS)
    late = waiters.join(ends, left_on="late", right_on="index", suffix="_source")
    messages = ends.filter(op="recv").join(ends.filter(op="send"), on="match", suffix="_source")
    for number, (name, pairs) in enumerate({"late rank": late, "message": messages}.items()):
        # Just inside the slices, to which an arrow is bound by its times.
        leaves_ns = pl.min_horizontal(pl.col("from_ns_source") + 1, "to_ns_source")
        lands_ns = pl.min_horizontal(pl.max_horizontal("met_ns", leaves_ns) + 1, "to_ns")
        pairs = pairs.filter(lands_ns >= leaves_ns, pl.col("new") | pl.col("new_source"))
        common = {
            "id": first_id + pl.col("index") * 2 + number + 1,
            "name": pl.lit(name),
            "cat": pl.lit(name),
        }
        yield pairs.select(
            **common, ph=pl.lit("s"), pid="pid_source", tid="tid_source", ts=leaves_ns / 1e3
        )
        yield pairs.select(
            "pid", "tid", **common, ph=pl.lit("f"), bp=pl.lit("e"), ts=lands_ns / 1e3
        )
