"""The tables that every reader gives and every analysis takes."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from commlens.errors import InputError
from commlens.record.column import Integers
from commlens.record.layout import HEADER_BYTES, Image, Pause, Sampling
from commlens.record.samples import Samples
from commlens.record.set_up import SetUp
from commlens.record.stacks import Stack
from commlens.tables.log import Log
from commlens.tables.schemas import (
    COMPUTE_SCHEMA,
    FIELDS,
    OPTIMIZER_SCHEMA,
    PHASE_SCHEMA,
    PROGRESS_SCHEMA,
    RANGE_SCHEMA,
    REACHED_SCHEMA,
    STACK_SCHEMA,
    STEP_SCHEMA,
    TOTAL_SCHEMA,
    frame_of,
)
from commlens.tables.store import NO_BOUND, FrameStore, SparseIndex, Store, frame_of_launches

_YEAR_2001_NS = 10**18
_STOPPED_S = 0.5  # without a heartbeat; csrc/record/heartbeat.h has the same limit


def _empty(schema: pl.Schema) -> Any:
    return field(default_factory=lambda: pl.DataFrame(schema=schema))


class ProcessState(str, enum.Enum):
    """What had become of a process when it was read."""

    RUNNING = "running"
    STOPPED = "stopped"  # by a signal or a debugger
    EXITED = "exited"
    KILLED = "killed"
    SAVED = "saved"  # all that there is, is a copy that was made at some time
    NO_RECORD = "no_record"


@dataclass(frozen=True)
class Process:
    rank: int
    host: str
    clock: str  # the same for processes that share one
    state: ProcessState = ProcessState.SAVED
    pid: int | None = None
    exit_code: int | None = None
    seen_ns: int | None = None  # its last sign of life
    end_error_s: float = 0  # how much later than that a killed one may have died
    is_end_exact: bool = False  # its keeper saw it die, and those two don't rest on a heartbeat
    signal: int | None = None  # that killed it
    suspended_ns: int = 0  # how long it has been stopped or frozen, in all
    resumed_ns: int = 0  # when it last went on after that
    unix_offset_ns: int = 0  # from its events' times to its host's Unix time
    steps: int = 0  # that it has marked
    dropped: int = 0  # events
    pause: Pause = Pause.NEVER
    sampling: Sampling | None = None  # None if its input can't have samples
    world_size: int | None = None  # these two as it has them
    rendezvous: str = ""
    set_up: SetUp = SetUp()
    lag_s: float = 0  # how much of its end may be missing, if no last copy of its record was made
    is_silent: bool = False  # it counts as killed only since its file has stopped changing
    unseen: tuple[str, ...] = ()  # ways of communicating that it uses, and that aren't recorded
    hidden_share: float | None = None  # of its GPU's communication, if its other kernels are known

    def awake_s(self, from_ns: int, to_ns: int) -> float:
        """The time in between, less all of it in which the process may have been suspended."""
        suspended_ns = min(self.suspended_ns, self.resumed_ns - from_ns)
        return max(to_ns - from_ns - suspended_ns * (from_ns < self.resumed_ns <= to_ns), 0) / 1e9

    @property
    def is_live_copy(self) -> bool:
        """Its record ends while it ran, so it may have died since."""
        return self.state is ProcessState.SAVED and self.lag_s > 0

    @property
    def was_stopped(self) -> bool:
        """By a signal or a debugger, when it was last seen. Its heartbeat ends before its life."""
        return self.state is ProcessState.STOPPED or self.end_error_s > _STOPPED_S

    @property
    def is_sampled(self) -> bool:
        return self.sampling in (Sampling.ON, Sampling.WITHOUT_WAITS)


@dataclass(frozen=True)
class RankProcess:
    """What results say of a process."""

    rank: int
    host: str | None
    pid: int | None
    device: str | None  # of its ops, and a GPU if it used one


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
    # The last step of each round: of those that follow each other without a forward pass.
    optimizer_steps: pl.DataFrame = _empty(OPTIMIZER_SCHEMA)
    range_readers: Sequence[Callable[[], pl.DataFrame]] = ()  # by process
    phase_readers: Sequence[Callable[[], pl.DataFrame]] = ()  # likewise
    image_readers: Sequence[Callable[[], Image]] = ()  # likewise, a record without its events
    twins: tuple[Process, ...] = ()  # that claim the rank of one of `processes`
    stacks: Mapping[int, Stack] = field(default_factory=dict)  # by the `stack_id` of a call
    progress: pl.DataFrame = _empty(PROGRESS_SCHEMA)  # `rank` and `number` name an event
    compute: pl.DataFrame = _empty(COMPUTE_SCHEMA)  # when a GPU ran other kernels; disjoint
    reached: pl.DataFrame = _empty(REACHED_SCHEMA)  # collectives that ended and have no event
    totals: pl.DataFrame = _empty(TOTAL_SCHEMA)  # of all events, also those that were dropped
    left_out: int = 0  # events that a digest has compared, and that the store lacks
    log: Log | None = None  # all that there is of a job that left only its log

    @cached_property
    def launches(self) -> pl.DataFrame:
        """A row per event, by process and then by age. `call` indexes `calls`.

        `process` is the rank in the process's header, which differs from `rank` only in a later
        world. `forward` counts the passes that DDP or FSDP had begun by then.
        """
        return self.store.frame()

    def ranges(self, process_indices: slice = slice(None)) -> pl.DataFrame:
        """The named ranges of some of the processes."""
        frames = (read() for read in self.range_readers[process_indices])
        return pl.concat([pl.DataFrame(schema=RANGE_SCHEMA), *frames])

    def phases(self, process_indices: slice = slice(None)) -> pl.DataFrame:
        """When some of the processes loaded a batch, or ran forward, backward or an optimizer."""
        frames = (read() for read in self.phase_readers[process_indices])
        return pl.concat([pl.DataFrame(schema=PHASE_SCHEMA), *frames])

    def from_images(self, read: Callable[[int, Image], pl.DataFrame]) -> pl.DataFrame:
        """What `read` finds in each rank's record, beside its events. Other inputs have none."""
        blank = read(0, np.zeros(HEADER_BYTES, np.uint8))
        pairs = zip(self.processes, self.image_readers, strict=False)
        return pl.concat([blank, *(read(process.rank, image()) for process, image in pairs)])

    def samples(self, process_index: int) -> Samples | None:
        return (
            Samples(self.image_readers[process_index]())
            if self.processes[process_index].is_sampled
            else None
        )

    def rank_processes(self) -> tuple[RankProcess, ...]:
        device = pl.col("device").sort_by(pl.col("device") == "cpu", "device", nulls_last=True)
        devices = dict(self.calls.group_by("rank").agg(device.first()).rows())
        return tuple(
            RankProcess(each.rank, each.host or None, each.pid, devices.get(each.rank))
            for each in self.processes
        )

    @cached_property
    def stack_frames(self) -> pl.DataFrame:
        """`stack_id` and `stack`."""
        rows = [{"stack_id": key, "stack": stack.texts} for key, stack in self.stacks.items()]
        return frame_of(rows, STACK_SCHEMA)

    def require_events(self) -> None:
        if self.log:
            raise InputError("a log holds no events, so only `commlens check` reads one")

    @property
    def marking_advice(self) -> str:
        if self.step_source == "profiler":
            return "profile with a schedule, and call the profiler's step()"
        return "mark them with commlens.step()"

    @property
    def absent_ranks(self) -> list[range]:
        bounds = [-1, *(process.rank for process in self.processes), self.world_size]
        return [range(low + 1, high) for low, high in itertools.pairwise(bounds) if high > low + 1]

    @cached_property
    def clocks(self) -> list[int]:
        """By process, a number for its clock. The lowest rank's is 0."""
        numbers: dict[str, int] = {}
        return [numbers.setdefault(process.clock, len(numbers)) for process in self.processes]

    @property
    def dropped(self) -> int:
        return sum(process.dropped for process in self.processes)

    def in_batches(self, size: int) -> Iterator["Tables"]:
        """Each has about so many of the events, which come by process and then oldest first."""
        marks = self.store.index
        lows, highs, room = np.zeros(len(marks), np.int64), np.zeros(len(marks), np.int64), size
        for process_index, own in enumerate(marks):
            stride, at = SparseIndex.stride(own.events), 0
            while at < len(own.numbers):
                end = min(at + max(room // stride, 1), len(own.numbers))
                lows[process_index] = own.numbers[at]
                highs[process_index] = own.numbers[end] if end < len(own.numbers) else NO_BOUND
                room, at = room - (end - at) * stride, end
                if room < stride:
                    yield self._between(lows, highs)
                    lows[:], highs[:], room = 0, 0, size
        yield self._between(lows, highs)

    def _between(self, lows: Integers, highs: Integers) -> "Tables":
        return self.with_events(frame_of_launches(self.store.excerpt(lows, highs)()))

    def with_events(self, launches: pl.DataFrame, *, left_out: int = 0) -> "Tables":
        """The same job, with only these rows of `launches`."""
        store = FrameStore(launches, [process.rank for process in self.processes])
        return dataclasses.replace(self, store=store, left_out=left_out)

    @property
    def event_count(self) -> int:
        """Of those in the store, which need not be read for this."""
        return sum(each.events for each in self.store.index)

    def with_hosts(self, launches: pl.LazyFrame) -> pl.LazyFrame:
        """Adds `host` and `unix_ns`. A trace may count its time from any instant."""
        rows = [(each.rank, each.host or None, each.unix_offset_ns) for each in self.processes]
        schema = {"process": pl.Int64, "host": pl.String, "offset_ns": pl.Int64}
        hosts = pl.LazyFrame(rows, schema, orient="row")
        unix_ns = pl.col("launch_ns") + pl.col("offset_ns")
        return launches.join(hosts, "process", "left", maintain_order="left").with_columns(
            unix_ns=pl.when(unix_ns > _YEAR_2001_NS).then(unix_ns)
        )

    def events(
        self, names: Iterable[str] = FIELDS, rows: slice | pl.Series = slice(None)
    ) -> pl.DataFrame:
        """The event table, or some of its columns and rows."""
        launches = self.launches[rows]
        return pl.DataFrame([self._column(launches, name) for name in names])

    def _column(self, launches: pl.DataFrame, name: str) -> pl.Series:
        if name in launches.columns:
            return launches[name]
        if name in ("host", "unix_ns"):
            return self.with_hosts(launches.lazy().select("process", "launch_ns")).collect()[name]
        if name == "stack":
            ids = self._column(launches, "stack_id").to_frame()
            return ids.join(self.stack_frames, "stack_id", "left", maintain_order="left")[name]
        shared = self.calls[name].gather(launches["call"])
        return shared.fill_null(launches["source"]) if name == "peer" else shared
