"""The tables that every reader gives and every analysis takes."""

import enum
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import msgspec
import polars as pl

from commlens.record.events import Event
from commlens.record.layout import Pause
from commlens.store import Store

FIELDS = tuple(each.name for each in fields(Event))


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
LAUNCH_SCHEMA = pl.Schema(
    _alike(pl.Int64(), "process", "number", "call", "seq", "source", "step", "channels")
    | _alike(pl.String(), "status", "timing", "error", "algorithm", "protocol")
    | _alike(pl.Int64(), "launch_ns", "start_ns", "end_ns", "blocked_start_ns", "blocked_end_ns")
    | _alike(pl.Boolean(), "future_taken")
)
STEP_SCHEMA = pl.Schema(_alike(pl.Int64(), "rank", "step", "start_ns", "end_ns"))
COMPUTE_SCHEMA = pl.Schema(_alike(pl.Int64(), "rank", "start_ns", "end_ns"))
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


def _empty(schema: pl.Schema) -> Any:
    return field(default_factory=lambda: pl.DataFrame(schema=schema))


def frame_of(rows: list[Any], schema: pl.Schema) -> pl.DataFrame:
    """From dicts or structs, through JSON: Polars takes nested Python lists 20 times slower."""
    return frame_of_lines(lines_of(rows), schema)


def lines_of(rows: list[Any]) -> bytes:
    return msgspec.json.Encoder().encode_lines(rows)


def frame_of_lines(lines: bytes, schema: pl.Schema) -> pl.DataFrame:
    return pl.read_ndjson(lines, schema=schema) if lines else pl.DataFrame(schema=schema)


class Life(str, enum.Enum):
    """What had become of a process when it was read."""

    RUNNING = "running"
    STOPPED = "stopped"  # by a signal or a debugger
    EXITED = "exited"
    KILLED = "killed"
    SAVED = "saved"  # all that there is, is a copy that it made at some time
    NO_RECORD = "no_record"


@dataclass(frozen=True)
class Process:
    rank: int
    host: str
    clock: str  # the same for processes that share one
    life: Life = Life.SAVED
    pid: int | None = None
    exit_code: int | None = None
    seen_ns: int | None = None  # its last sign of life
    unix_offset_ns: int = 0  # from its events' times to its host's Unix time
    steps: int = 0  # that it has marked
    dropped: int = 0  # events
    pause: Pause = Pause.NEVER


@dataclass(frozen=True)
class Tables:
    """One attempt of a job.

    What repeats stays in `calls` until it is asked for: an all-gather over 1,000 ranks has 1,000
    shapes, and a run may have millions of them.
    """

    store: Store
    calls: pl.DataFrame
    processes: tuple[Process, ...]  # by rank
    world_size: int
    members: Mapping[str, tuple[range, ...]]  # by group id, where they are known
    warnings: tuple[str, ...]  # about the input
    steps: pl.DataFrame = _empty(STEP_SCHEMA)  # without a start, one begins where the last ended
    step_source: str = "marked"
    progress: pl.DataFrame = _empty(PROGRESS_SCHEMA)  # `rank` and `number` name an event
    compute: pl.DataFrame = _empty(COMPUTE_SCHEMA)  # when a GPU ran other kernels; disjoint
    reached: pl.DataFrame = _empty(REACHED_SCHEMA)  # collectives that ended and have no event
    totals: pl.DataFrame = _empty(TOTAL_SCHEMA)  # of all events, also those that were dropped

    @cached_property
    def launches(self) -> pl.DataFrame:
        """A row per event, by process and then by age. `call` indexes `calls`.

        `process` is the rank in the process's header, which differs from `rank` only in a later
        world.
        """
        return self.store.frame()

    @property
    def absent_ranks(self) -> list[range]:
        bounds = [-1, *(process.rank for process in self.processes), self.world_size]
        return [range(low + 1, high) for low, high in itertools.pairwise(bounds) if high > low + 1]

    @property
    def dropped(self) -> int:
        return sum(process.dropped for process in self.processes)

    def events(
        self, names: Iterable[str] = FIELDS, rows: slice | pl.Series = slice(None)
    ) -> pl.DataFrame:
        """The event table, or some of its columns and rows."""
        launches = self.launches[rows]

        def column(name: str) -> pl.Series:
            if name in launches.columns:
                return launches[name]
            shared = self.calls[name].gather(launches["call"])
            return shared.fill_null(launches["source"]) if name == "peer" else shared

        return pl.DataFrame([column(name) for name in names])
