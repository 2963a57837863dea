"""The columns of each table, and how rows become one."""

from dataclasses import fields
from typing import Any

import msgspec
import polars as pl

from commlens.record.events import Event
from commlens.record.launches import FLAG_COLUMNS

FIELDS = tuple(each.name for each in fields(Event))


def _alike(dtype: pl.DataType, *names: str) -> dict[str, pl.DataType]:
    return dict.fromkeys(names, dtype)


CALL_SCHEMA = pl.Schema(
    _alike(pl.Int64(), "rank", "group_size", "peer", "tag", "root", "bytes")
    | _alike(pl.String(), "op", "variant", "origin", "backend", "device", "dtype", "reduce_op")
    | _alike(pl.String(), "group_id", "group", "site", "region")
    | _alike(pl.String(), "user_site", "purpose", "module", "thread", "where")
    | _alike(pl.String(), "exception_type", "exception_site", "exception_function", "world")
    | _alike(pl.Int64(), "stack_id", "stream")
    | _alike(pl.Boolean(), "async_op", "seq_aligned", "tracks_grad")
    | _alike(pl.List(pl.List(pl.Int64)), "input_shapes", "output_shapes")
    | _alike(pl.List(pl.Int64), "input_splits", "output_splits")
)
LAUNCH_SCHEMA = pl.Schema(
    _alike(pl.Int64(), "process", "number", "call", "seq", "source", "step", "channels")
    | _alike(pl.Int64(), "forward", "ready_ns", "hidden_ns")
    | _alike(pl.String(), "status", "timing", "error", "algorithm", "protocol")
    | _alike(pl.Int64(), "launch_ns", "start_ns", "end_ns", "blocked_start_ns", "blocked_end_ns")
    | _alike(pl.Boolean(), *FLAG_COLUMNS)
)
STACK_SCHEMA = pl.Schema({"stack_id": pl.Int64(), "stack": pl.List(pl.String)})
STEP_SCHEMA = pl.Schema(_alike(pl.Int64(), "rank", "step", "start_ns", "end_ns"))
OPTIMIZER_SCHEMA = pl.Schema(_alike(pl.Int64(), "rank", "round", "optimizer", "end_ns"))
RANGE_SCHEMA = pl.Schema(
    {"rank": pl.Int64(), "name": pl.String()} | _alike(pl.Int64(), "thread", "start_ns", "end_ns")
)
PHASE_SCHEMA = pl.Schema(
    {"rank": pl.Int64(), "phase": pl.String()}
    | _alike(pl.Int64(), "optimizer_step", "thread", "start_ns", "end_ns")
    | _alike(pl.Int64(), "device_start_ns", "device_end_ns")
    | {"implied": pl.Boolean()}
)
SUMMARY_SCHEMA = pl.Schema(
    _alike(pl.Int64(), "rank", "optimizer_step", "optimizer", "end_ns", "updated_bytes")
    | _alike(pl.Int64(), "events", "bytes", "reduced_bytes", "blocked_ns")
)
REACHED_SCHEMA = pl.Schema({"rank": pl.Int64(), "group_id": pl.String(), "seq": pl.Int64()})
TOTAL_SCHEMA = pl.Schema(
    _alike(pl.String(), "op", "backend", "group_id", "group")
    | _alike(
        pl.Int64(), "process", "group_size", "events", "bytes", "failed", "timed", "duration_ns"
    )
)
PROGRESS_SCHEMA = pl.Schema(
    _alike(pl.Int64(), "rank", "number", "channel")
    | _alike(pl.String(), "status", "direction", "waiting_for")
    | _alike(pl.Int64(), "peer", "nccl_peer", "steps", "steps_done", "bytes", "moved_ns")
)


def frame_of(rows: list[Any], schema: pl.Schema) -> pl.DataFrame:
    """Makes a table of dicts or structs via JSON: Polars takes nested lists 20 times slower."""
    return frame_of_lines(lines_of(rows), schema)


def lines_of(rows: list[Any]) -> bytes:
    return msgspec.json.Encoder().encode_lines(rows)


def frame_of_lines(lines: bytes, schema: pl.Schema) -> pl.DataFrame:
    return pl.read_ndjson(lines, schema=schema) if lines else pl.DataFrame(schema=schema)
