"""The tables that every reader gives and every analysis takes."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from commlens.errors import InputError, tells_of_unread_file
from commlens.record.column import Integers
from commlens.record.history import NO_MILESTONES, Milestones
from commlens.record.samples import Samples
from commlens.record.set_up import SetUpCall
from commlens.record.stacks import Stack
from commlens.tables.log import Log
from commlens.tables.process import Process, RankProcess
from commlens.tables.schemas import (
    FIELDS,
    OPTIMIZER_SCHEMA,
    PHASE_SCHEMA,
    PROGRESS_SCHEMA,
    RANGE_SCHEMA,
    REACHED_SCHEMA,
    STACK_SCHEMA,
    STEP_SCHEMA,
    SUMMARY_SCHEMA,
    TOTAL_SCHEMA,
    frame_of,
)
from commlens.tables.store import (
    NO_BOUND,
    FrameStore,
    SparseIndex,
    Store,
    frame_of_launches,
)
from commlens.tables.traits import with_traits
from commlens.unseen import GRAPHS

# An earlier time counts from a boot or a profile's start, and is no Unix time.
_YEAR_2001_NS = 10**18


def _empty(schema: pl.Schema) -> Any:
    return field(default_factory=lambda: pl.DataFrame(schema=schema))


@dataclass(frozen=True)
class Advice:
    """How a user gets more out of this kind of input. Each text completes a sentence of ours."""

    marking_steps: str = "mark them with commlens.step()"
    buffer_setting: str | None = None  # a larger value of it keeps more events
    timing_gpu_ops: str | None = None  # for ops on a GPU of which only the launch is known


@dataclass(frozen=True)
class Tables:
    """All that is known of one world of a job, in one attempt, in the same form for every format.

    An event is one rank's part in one op. It has a row in `launches`, with its times and status,
    which points to a row in `calls`, with its op, group, shapes and site. What repeats stays in
    `calls` until it is asked for: an all-gather over 1,000 ranks has 1,000 shapes, and a run may
    have millions of them.
    """

    store: Store
    calls: pl.DataFrame  # `CALL_SCHEMA`, and the columns of tables/traits.py
    processes: tuple[Process, ...]  # by rank
    world_size: int
    members: Mapping[str, tuple[range, ...]]  # by group id, where they are known
    warnings: tuple[str, ...]  # about the input
    steps: pl.DataFrame = _empty(STEP_SCHEMA)  # without a start, one begins where the last ended
    # The steps are a profile's: they need not follow each other, and may begin with a warm-up.
    steps_are_sampled: bool = False
    # By step, such as "decode", if the job said so itself. Such steps have the times of its GPU.
    step_kinds: Mapping[int, str] = field(default_factory=dict)
    advice: Advice = Advice()
    # The last step of each round: of those that follow each other without a forward pass.
    optimizer_steps: pl.DataFrame = _empty(OPTIMIZER_SCHEMA)
    # These fetch more about one process when it is asked for. An input that lacks it has none.
    range_readers: Sequence[Callable[[], pl.DataFrame]] = ()
    phase_readers: Sequence[Callable[[], pl.DataFrame]] = ()
    summary_readers: Sequence[Callable[[], pl.DataFrame]] = ()
    sample_readers: Sequence[Callable[[], Samples]] = ()
    new_group_readers: Sequence[Callable[[int], SetUpCall | None]] = ()
    compute_readers: Sequence[Callable[[], Integers]] = ()  # when other kernels ran; in order
    twins: tuple[Process, ...] = ()  # that claim the rank of one of `processes`
    stacks: Mapping[int, Stack] = field(default_factory=dict)  # by the `stack_id` of a call
    progress: pl.DataFrame = _empty(PROGRESS_SCHEMA)  # `rank` and `number` name an event
    reached: pl.DataFrame = _empty(REACHED_SCHEMA)  # collectives that ended and have no event
    totals: pl.DataFrame = _empty(TOTAL_SCHEMA)  # of all events, also those that were dropped
    left_out: int = 0  # events that a digest has compared, and that the store lacks
    log: Log | None = None  # all that there is of a job that left only its log
    milestones: Milestones = NO_MILESTONES  # of the first process
    scratch: object = None  # keeps files that were unpacked or copied while they may be read
    # These three are for a job of several worlds. Worlds of one kind have the same role.
    world: str | None = None
    role: str | None = None
    is_joined: bool = False  # it is a group that processes of other worlds made by hand
    # The rest of the job, which only the world that was asked for has. Oldest attempts come first.
    other_worlds: tuple["Tables", ...] = ()
    attempt: int | None = None  # from 1; None if the input can't tell how attempts ended
    earlier_attempts: Sequence[Callable[[], "Tables"]] = ()
    later_attempts: Sequence[Callable[[], "Tables"]] = ()
    # Once idle time has been taken out of all clocks: where on the first process's, and how much.
    idle_cuts: Integers = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    idle_sites: frozenset[str] = frozenset()  # at which ranks wait for work without saying so

    def __post_init__(self) -> None:
        object.__setattr__(self, "calls", with_traits(self.calls))

    @cached_property
    def launches(self) -> pl.DataFrame:
        """A row per event, by process and then by age. `call` indexes `calls`.

        `process` is the rank in the process's header, which differs from `rank` only in a later
        world. `forward` counts the passes that DDP or FSDP had begun by then.
        """
        return self.store.frame()

    def unseen_ways(self, processes: Iterable[Process]) -> tuple[str, ...]:
        """The ways in which these processes communicate past the recorder."""
        ways = dict.fromkeys(way for process in processes for way in process.unseen)
        if GRAPHS in ways and self.calls["is_replayed"].any():  # NCCL's plugin saw the replays
            del ways[GRAPHS]
        return tuple(ways)

    @cached_property
    def unseen_ranks(self) -> list[int]:
        """The ranks that have such a way."""
        ways = set(self.unseen_ways(self.processes))
        return [process.rank for process in self.processes if ways.intersection(process.unseen)]

    def ranges(self, process_indices: slice = slice(None)) -> pl.DataFrame:
        """The named ranges of some of the processes."""
        frames = (read() for read in self.range_readers[process_indices])
        return pl.concat([pl.DataFrame(schema=RANGE_SCHEMA), *frames])

    def phases(self, process_indices: slice = slice(None)) -> pl.DataFrame:
        """When some of the processes loaded a batch, or ran forward, backward or an optimizer."""
        frames = (read() for read in self.phase_readers[process_indices])
        return pl.concat([pl.DataFrame(schema=PHASE_SCHEMA), *frames])

    def step_summaries(self) -> pl.DataFrame:
        """What each step of an optimizer updated, and what was communicated since the last."""
        frames = (read() for read in self.summary_readers)
        return pl.concat([pl.DataFrame(schema=SUMMARY_SCHEMA), *frames])

    def samples(self, process_index: int) -> Samples | None:
        """Where a process's threads were over time, if it was sampled."""
        is_sampled = self.processes[process_index].is_sampled
        return self.sample_readers[process_index]() if is_sampled else None

    def new_group_call(self, process_index: int, place: int) -> SetUpCall | None:
        """A process's call of new_group at one of the places in its `set_up.groups`."""
        return self.new_group_readers[process_index](place)

    def rank_processes(self) -> tuple[RankProcess, ...]:
        device = pl.col("device").sort_by(pl.col("device") == "cpu", "device", nulls_last=True)
        devices = dict(self.calls.group_by("rank").agg(device.first()).rows())
        return tuple(
            RankProcess(each.rank, each.host or None, each.pid, devices.get(each.rank), each.name)
            for each in self.processes
        )

    @cached_property
    def stack_frames(self) -> pl.DataFrame:
        """A table of each `stack_id` and its `stack`, as text."""
        rows = [{"stack_id": key, "stack": stack.texts} for key, stack in self.stacks.items()]
        return frame_of(rows, STACK_SCHEMA)

    def require_events(self) -> None:
        if self.log:
            raise InputError("a log holds no events, so only `commlens check` reads one")

    @property
    def absent_ranks(self) -> list[range]:
        bounds = [-1, *(process.rank for process in self.processes), self.world_size]
        return [range(low + 1, high) for low, high in itertools.pairwise(bounds) if high > low + 1]

    @property
    def has_unread_files(self) -> bool:
        """Whether a file was passed over, so that a rank's absence says nothing about the rank."""
        return any(map(tells_of_unread_file, self.warnings))

    @cached_property
    def clocks(self) -> list[int]:
        """By process, a number for its clock. The lowest rank's is 0."""
        numbers: dict[str, int] = {}
        return [numbers.setdefault(process.clock, len(numbers)) for process in self.processes]

    def clock_offsets_ns(self, reference: Process) -> list[int]:
        """By process, what to add to its times to get another's, as the hosts' wall clocks say."""
        return [
            (each.unix_offset_ns - reference.unix_offset_ns) * (each.clock != reference.clock)
            for each in self.processes
        ]

    def launches_of(self, process_index: int) -> pl.DataFrame:
        """One process's rows of `launches`, without reading the others'."""
        highs = (np.arange(len(self.processes)) == process_index) * NO_BOUND
        return frame_of_launches(self.store.excerpt(0 * highs, highs)())

    @property
    def dropped(self) -> int:
        return sum(process.dropped for process in self.processes)

    def in_batches(self, size: int) -> Iterator["Tables"]:
        """Yields the job in parts of about `size` events, by process and then oldest first."""
        indexes = self.store.index
        lows, highs, room = np.zeros(len(indexes), np.int64), np.zeros(len(indexes), np.int64), size
        for process_index, own in enumerate(indexes):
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
        """How many events the store has. They need not be read for this."""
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
