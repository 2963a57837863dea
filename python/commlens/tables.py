"""The tables that every reader gives and every analysis takes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

import polars as pl

from commlens.record.events import Event
from commlens.record.header import Header

FIELDS = tuple(field.name for field in fields(Event))


def _alike(dtype: pl.DataType, *names: str) -> dict[str, pl.DataType]:
    return dict.fromkeys(names, dtype)


CALL_SCHEMA = pl.Schema(
    _alike(pl.Int64(), "rank", "group_size", "peer", "tag", "root", "bytes")
    | _alike(pl.String(), "op", "variant", "origin", "backend", "device", "dtype", "reduce_op")
    | _alike(pl.String(), "group_id", "group", "site", "region")
    | _alike(pl.Boolean(), "async_op", "seq_aligned")
    | _alike(pl.List(pl.List(pl.Int64)), "input_shapes", "output_shapes")
    | _alike(pl.List(pl.Int64), "input_splits", "output_splits")
)
PROGRESS_SCHEMA = pl.Schema(
    _alike(pl.Int64(), "rank", "number", "channel")
    | _alike(pl.String(), "status", "direction", "waiting_for")
    | _alike(pl.Int64(), "peer", "nccl_peer", "steps", "steps_done", "bytes", "moved_ns")
)


@dataclass(frozen=True)
class Tables:
    """One attempt of a job.

    What repeats stays in `calls` until it is asked for: an all-gather over 1,000 ranks has 1,000
    shapes, and a run may have millions of them.
    """

    # A row per event, by process and then by age. `call` indexes `calls`. `process` is the rank in
    # the process's header, which differs from `rank` only in a later world.
    launches: pl.DataFrame
    calls: pl.DataFrame
    steps: pl.DataFrame  # rank, step, end_ns
    progress: pl.DataFrame  # from the NCCL plugin; `rank` and `number` name an event
    processes: tuple[Header, ...]  # by rank
    members: Mapping[str, tuple[range, ...]]  # by group id, where they are known
    dropped: int
    warnings: tuple[str, ...]  # about the input

    def events(self, names: Iterable[str] = FIELDS, rows: slice = slice(None)) -> pl.DataFrame:
        """The event table, or some of its columns and rows."""
        launches = self.launches[rows]

        def column(name: str) -> pl.Series:
            if name in launches.columns:
                return launches[name]
            shared = self.calls[name].gather(launches["call"])
            return shared.fill_null(launches["source"]) if name == "peer" else shared

        return pl.DataFrame([column(name) for name in names])
