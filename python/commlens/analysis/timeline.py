"""All that is worked out per event, for the analyses to sum up."""

from dataclasses import dataclass

import polars as pl

from commlens.analysis import traffic
from commlens.analysis.blocking import with_blocking
from commlens.analysis.clocks import Clock, Clocks
from commlens.analysis.matching import match_events
from commlens.analysis.op_table import IS_MESSAGE
from commlens.analysis.phases import with_phases
from commlens.analysis.steps import Iterations, with_steps
from commlens.tables import Tables

_TIMES = ("launch", "start", "end", "blocked_start", "blocked_end")
_FIELDS = [
    *["process", "number", "call", "rank", "op", "backend", "device", "origin", "dtype", "bytes"],
    *["group_id", "group", "group_size", "seq", "seq_aligned", "peer", "tag", "root"],
    *["status", "timing", "async_op", "future_taken", "site", "step", "region"],
    *(f"{name}_ns" for name in _TIMES),
]


@dataclass(frozen=True)
class Timeline:
    events: pl.DataFrame  # `index` is the row; times without `_ns` are seconds on one clock
    clocks: tuple[Clock, ...]
    iterations: Iterations | None
    parts: pl.DataFrame  # of all-to-alls


def build_timeline(tables: Tables) -> Timeline:
    parts = traffic.parts_of(tables)
    events = (
        tables.events(_FIELDS)
        .with_columns(index=pl.int_range(pl.len(), dtype=pl.Int64))
        .join(traffic.summarise_calls(parts), on="call", how="left", maintain_order="left")
        .with_columns(pl.col("has_empty_part").fill_null(pl.col("op") == "all_to_all"))
    )
    seen_ns = {process.rank: process.seen_ns for process in tables.processes}
    events = match_events(events).with_columns(
        seen_ns=pl.col("process").replace_strict(seen_ns, return_dtype=pl.Int64)
    )
    clocks = Clocks(events, tables.processes)
    events = clocks.align(events, *_TIMES, "seen").with_columns(
        clock=clocks.clock(), clock_error_s=clocks.error_s()
    )

    spans_clocks = pl.col("clock").min().over("match") != pl.col("clock").max().over("match")
    adrift = spans_clocks & pl.col("clock_error_s").max().over("match").is_infinite()
    adrift &= pl.col("match").is_not_null()
    # The ranks of an uneven collective differ in size, but it is one op, as large as the largest.
    shared = pl.col("operation").is_not_null() & ~IS_MESSAGE
    largest = pl.col("bytes").max().over("operation", "op")
    events = events.with_columns(
        match=pl.when(~adrift).then("match"),
        unusable=pl.when(adrift).then(pl.lit("clock_unknown")).otherwise("unusable"),
        operation_bytes=pl.when(shared).then(largest).otherwise("bytes"),
        begin=pl.coalesce("start", "launch"),
        duration_s=pl.when(pl.col("status") == "ok").then(pl.col("end_ns") - pl.col("start_ns"))
        / 1e9,
    ).drop(f"{name}_ns" for name in _TIMES)

    events, iterations = with_steps(events, tables, clocks)
    return Timeline(with_blocking(with_phases(events)), clocks.results(), iterations, parts)
