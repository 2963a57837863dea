"""A job's events and processes, laid out for the questions that a diagnosis asks."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple

import polars as pl

from commlens.analysis.hangs.step_numbers import StepNumbers
from commlens.analysis.ops.clocks import offsets_by_ends
from commlens.analysis.ops.sequence_keys import COLLECTIVE_SEQUENCE_KEY, SEQUENCE_KEY, with_source
from commlens.record.layout import Pause
from commlens.record.samples import Samples
from commlens.record.stacks import Stack
from commlens.tables.job import Tables
from commlens.tables.ops import ENDS_TOGETHER, IS_MESSAGE
from commlens.tables.process import Process, ProcessState

# How far apart two instants must be for their order to be known.
_ONE_CLOCK_S = 0.025  # a busy host takes about this long to deliver a signal to all its ranks
_ALIGNED_S = 0.25

MAIN_THREAD = "MainThread"

_LAUNCH_FIELDS = ["process", "number", "call", "seq", "status", "timing", "future_taken"]
_LAUNCH_FIELDS += ["launch_ns", "start_ns", "end_ns", "blocked_start_ns", "dispatching"]


class Row(NamedTuple):
    """An event."""

    rank: int
    number: int
    op: str
    group_id: str | None
    group: str | None
    group_size: int | None
    seq: int | None
    peer: int | None
    tag: int | None
    site: str | None
    user_site: str | None
    where: str | None
    stack_id: int | None
    purpose: str | None
    module: str | None
    thread: str | None
    region: str | None
    process: int
    size_bytes: int | None
    step: int | None
    error: str | None
    device: str | None
    launch_ns: int
    start_ns: int | None
    end_ns: int | None
    status: str
    sequence_key: int

    @property
    def is_message(self) -> bool:
        return self.op in ("send", "recv")

    @property
    def any_source(self) -> bool:
        return self.op == "recv" and self.peer is None

    @property
    def refused(self) -> bool:
        """The backend never took it, so it gave its number back."""
        return self.status == "failed" and self.seq is None and not self.any_source

    @property
    def timed_out(self) -> bool:
        return is_timeout(self.error)


def actor_of(thread: str | None) -> str:
    """The thread that an op counts for. torch's own threads work for the main one."""
    return MAIN_THREAD if not thread or thread.startswith("pt_") else thread


def is_timeout(error: str | None) -> bool:
    return any(word in (error or "").lower() for word in ("timed out", "timeout"))


def keys_of_calls(tables: Tables) -> pl.DataFrame:
    """By call, a `key` that is the same for it on any rank. `sized` has its size in it too."""
    by_stack = {key: stack.call_key for key, stack in tables.stacks.items()}
    stack = pl.col("stack_id").replace_strict(by_stack, default=None, return_dtype=pl.Int64)
    site = pl.when(stack.is_null()).then("site")
    key = pl.struct("op", "root", "purpose", "module", stack=stack, line=site).hash()
    return tables.calls.select(
        key=key.reinterpret(signed=True),
        sized=pl.struct("bytes", "dtype", key=key).hash().reinterpret(signed=True),
        located=stack.is_not_null() | site.is_not_null(),
        is_bucket=pl.col("purpose").eq_missing("ddp_bucket"),
    )


class Job:
    """`events` has a few columns of every event, and `rows` gives more of some."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        calls = tables.calls.select(
            "rank",
            "async_op",
            "peer",
            "tag",
            message=IS_MESSAGE,
            sends=pl.col("op") == "send",
            together=ENDS_TOGETHER,
            dumped=pl.col("origin") == "dump",
            on_host=pl.col("device").eq_missing("cpu"),
            group=pl.col("group_id").hash(),
            aligned=(pl.col("seq_aligned") & pl.col("group_id").is_not_null())
            .all()
            .over("group_id"),
            sequence_key=SEQUENCE_KEY,
        )
        launches = tables.launches
        events = launches.select(_LAUNCH_FIELDS).hstack(calls[launches["call"]])
        events = events.with_row_index("index")
        if launches["source"].is_null().all():
            self.events = events
        else:
            source = pl.lit(launches["source"])
            sequence_key = pl.when(source.is_null()).then("sequence_key")
            self.events = events.with_columns(
                peer=pl.coalesce("peer", source),
                sequence_key=sequence_key.otherwise(with_source(pl.col("sequence_key"), source)),
            )

        # A process can have another rank in a later world.
        newest = self.events.filter(pl.col("process").ne_missing(pl.col("process").shift(-1)))
        by_header = {process.rank: process for process in tables.processes}
        self.processes = by_header | {
            rank: dataclasses.replace(by_header[process], rank=rank)
            for process, rank in newest.select("process", "rank").rows()
            if process != rank
        }
        self._newest = newest["index"]
        self._members: dict[str | None, list[int]] = {}

    def rows(self, events: pl.DataFrame) -> list[Row]:
        """Takes some of `events`, whose `status` may have been corrected."""
        names = (name.removeprefix("size_") for name in Row._fields[:-2])
        more = self.tables.events(names, events["index"])
        return list(
            map(Row._make, more.hstack(events.select("status", "sequence_key")).iter_rows())
        )

    @cached_property
    def last_rows(self) -> dict[int, Row]:
        return {row.rank: row for row in self.rows(self.events[self._newest])}

    @cached_property
    def counts(self) -> pl.DataFrame:
        """The `count` of ops that a `rank` has launched in a `sequence_key`."""
        null = pl.lit(None, pl.Int64)
        group = pl.col("group_id").hash()
        reached = self.tables.reached.with_columns(tag=null, peer=null, message=False, sends=False)
        reached = reached.with_columns(group=group, sequence_key=COLLECTIVE_SEQUENCE_KEY)
        names = ["sequence_key", "rank", "message", "sends", "peer", "group", "seq"]
        return (
            pl.concat(
                [
                    self.events.select("aligned", *names).filter("aligned").drop("aligned"),
                    reached.select(names),
                ]
            )
            .group_by("sequence_key", "rank")
            .agg(pl.col("message", "sends", "peer", "group").first(), count=pl.col("seq").max())
        )

    def samples(self, rank: int) -> Samples | None:
        row = self.last_rows.get(rank)
        process_index = self._process_indices.get(row.process if row else rank)
        return None if process_index is None else self.tables.samples(process_index)

    def ranges(self, row: Row) -> pl.DataFrame:
        """Of the process that launched it."""
        process_index = self._process_indices[row.process]
        return self.tables.ranges(slice(process_index, process_index + 1))

    @property
    def has_step_marks(self) -> bool:
        return self._steps.marks is not None

    def step_of(self, row: Row) -> int | None:
        return (
            row.step
            if row.step is not None
            else self._steps.at(self._process_indices[row.process], row.launch_ns)
        )

    @cached_property
    def _steps(self) -> StepNumbers:
        return StepNumbers(self.tables)

    @cached_property
    def _process_indices(self) -> dict[int, int]:
        return {
            process.rank: process_index
            for process_index, process in enumerate(self.tables.processes)
        }

    def idle_s(self, rank: int) -> float | None:
        """From its last op until it was last seen."""
        row, process = self.last_rows.get(rank), self.processes[rank]
        if row is None or process.seen_ns is None:
            return None
        return process.awake_s(row.end_ns or row.launch_ns, process.seen_ns)

    @cached_property
    def call_keys(self) -> pl.DataFrame:
        return keys_of_calls(self.tables)

    def stack_of(self, row: Row) -> Stack | None:
        return self.tables.stacks.get(row.stack_id or 0)

    def state(self, rank: int) -> ProcessState:
        return self.processes[rank].state if rank in self.processes else ProcessState.NO_RECORD

    def has_ended(self, rank: int) -> bool:
        return self.state(rank) in (ProcessState.EXITED, ProcessState.KILLED)

    def has_crashed(self, rank: int) -> bool:
        life = self.state(rank)
        return life is ProcessState.KILLED or (
            life is ProcessState.EXITED and bool(self.processes[rank].exit_code)
        )

    def is_cut_short(self, rank: int) -> bool:
        """Its record is a copy that ends before another rank lost its connection."""
        process, lost = self.processes[rank], self._last_to_break
        if not process.is_live_copy or lost is None:
            return False
        return self.end_s(rank) < self.time_s(lost.rank, lost.end_ns or 0) + _ALIGNED_S

    @cached_property
    def _last_to_break(self) -> Row | None:
        broken = [row for row in self.last_rows.values() if row.error and row.end_ns]
        return max(broken, key=lambda row: self.time_s(row.rank, row.end_ns or 0), default=None)

    def is_hidden(self, rank: int) -> bool:
        """It may have run ops that we can't see."""
        return rank not in self.processes or self.processes[rank].pause is Pause.NOW

    def last_threads(self, sequence_keys: Collection[int]) -> dict[tuple[int, int], str | None]:
        """By sequence_key and rank, the thread that launched the latest op."""
        events = self.events.filter(pl.col("sequence_key").is_in(list(sequence_keys)))
        last = events.unique(["sequence_key", "rank"], keep="last")
        threads = self.tables.calls["thread"].gather(last["call"])
        return dict(zip(last.select("sequence_key", "rank").rows(), threads, strict=True))

    def is_in_background(self, row: Row) -> bool:
        """Whether its thread runs beside a main thread that launches at least as many ops."""
        if (actor := actor_of(row.thread)) == MAIN_THREAD:
            return False
        ops = self._ops_by_actor
        return ops[row.rank, MAIN_THREAD] >= ops[row.rank, actor]

    @cached_property
    def _ops_by_actor(self) -> Counter[tuple[int, str]]:
        threads = self.tables.calls["thread"].gather(self.events["call"])
        counts: Counter[tuple[int, str]] = Counter()
        for rank, thread, count in self.events.group_by("rank", thread=threads).len().rows():
            counts[rank, actor_of(thread)] += count
        return counts

    def members(self, row: Row) -> list[int]:
        """Of the op's group, as far as they are known."""
        if row.group_id not in self._members:
            size = self.tables.world_size
            if runs := self.tables.members.get(row.group_id or ""):
                members = list(itertools.islice(itertools.chain(*runs), row.group_size))
            elif row.group_size == size:
                members = list(range(size))
            else:
                ours = self.tables.calls.filter(pl.col("group_id") == pl.lit(row.group_id))
                members = ours["rank"].unique().sort().to_list()
            self._members[row.group_id] = members
        return self._members[row.group_id]

    def history(self, rank: int, *only: pl.Expr, names: Iterable[str]) -> pl.DataFrame:
        return self.tables.events(names, self.events.filter(*only, rank=rank)["index"])

    def time_s(self, rank: int, local_ns: int) -> float:
        """On one clock for all ranks, to within `slack_s`."""
        process = self.processes[rank]
        return self._wall_s(process, local_ns) - self._offsets_s.get(process.clock, 0)

    def end_s(self, rank: int) -> float:
        return self.time_s(rank, self.processes[rank].seen_ns or 0)

    def slack_s(self, one: int, other: int) -> float:
        """Infinite between clocks that no op ties together, since wall clocks can be anywhere."""
        both = self.processes[one], self.processes[other]
        lag_s = max(each.lag_s + each.end_error_s for each in both)
        clocks = {each.clock for each in both}
        if len(clocks) == 1:
            return lag_s + _ONE_CLOCK_S
        return lag_s + (_ALIGNED_S if clocks <= self._offsets_s.keys() else math.inf)

    def hosts_of(self, ranks: Iterable[int]) -> list[str]:
        return sorted({self.processes[r].host for r in ranks if r in self.processes} - {""})

    @cached_property
    def ranks_by_host(self) -> dict[str, list[int]]:
        ranks: dict[str, list[int]] = {}
        for rank, process in sorted(self.processes.items()):
            ranks.setdefault(process.host, []).append(rank)
        return ranks

    def whole_hosts(self, ranks: Collection[int]) -> list[str]:
        """The hosts of these ranks, if they have no others and the job has other hosts."""
        hosts = self.hosts_of(ranks)
        on_them = sum(len(self.ranks_by_host[host]) for host in hosts)
        return hosts if on_them == len(ranks) < len(self.processes) else []

    def _wall_s(self, process: Process, local_ns: int) -> float:
        return (local_ns + self._wall_offsets_ns[process.clock]) / 1e9

    @cached_property
    def _wall_offsets_ns(self) -> dict[str, int]:
        """Less a common origin, which a float couldn't hold to the microsecond."""
        processes = self.tables.processes
        origin_ns = processes[0].unix_offset_ns
        return {process.clock: process.unix_offset_ns - origin_ns for process in processes}

    @cached_property
    def _offsets_s(self) -> dict[str, float]:
        """How far each wall clock is off, by the last collectives that ranks left together."""
        clocks = list(self._wall_offsets_ns)
        if len(clocks) == 1:
            return {}
        ranks = (process.rank for process in self.tables.processes)
        clock_of = dict(zip(ranks, self.tables.clocks, strict=True))
        walls_s = {number: ns / 1e9 for number, ns in enumerate(self._wall_offsets_ns.values())}
        ends = (
            self.events.filter("aligned", "together", pl.col("end_ns").is_not_null(), status="ok")
            .filter(pl.col("seq") > pl.col("seq").max().over("sequence_key") - 8)
            .with_columns(clock=pl.col("process").replace_strict(clock_of, return_dtype=pl.Int64))
            .select(
                "clock",
                match=pl.struct("sequence_key", "seq").hash(),
                time=pl.col("end_ns") / 1e9
                + pl.col("clock").replace_strict(walls_s, return_dtype=pl.Float64),
            )
        )
        found = zip(clocks, offsets_by_ends(ends, len(clocks)).tolist(), strict=True)
        return {clock: offset_s for clock, offset_s in found if not math.isnan(offset_s)}
