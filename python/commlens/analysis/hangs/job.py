"""A job's ops and processes, laid out for the questions that a diagnosis asks.

Matching, clocks and steps are the timeline's, so `check` and `report` agree on all three.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.ops.calls import MAIN_THREAD, THREAD
from commlens.analysis.timeline.building import Timeline
from commlens.record.column import Column
from commlens.record.layout import Pause
from commlens.record.samples import Samples
from commlens.record.stacks import Stack
from commlens.tables.job import Tables
from commlens.tables.ops import ENDS_TOGETHER, IS_MESSAGE
from commlens.tables.process import ProcessState
from commlens.tables.ranges import LOADER
from commlens.tables.store import frame_of_launches

# How far apart two instants must be for their order to be known.
_ONE_CLOCK_S = 0.025  # a busy host takes about this long to deliver a signal to all its ranks
_ALIGNED_S = 0.25  # between hosts, where a lost connection also takes a while to be noticed

_LAUNCH_FIELDS = ["process", "number", "call", "seq", "status", "timing"]


class Row(NamedTuple):
    """One rank's part in one op."""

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
    error: str | None
    device: str | None
    launch_ns: int
    start_ns: int | None
    end_ns: int | None
    dispatching: bool
    status: str
    aligned: bool  # its number can be compared with other ranks'
    sequence_key: int  # the same for ops that are numbered together
    position: int  # in `Job.events`, and in the timeline's `ops`
    actor_thread: str  # by `THREAD`

    @property
    def is_message(self) -> bool:
        return self.op in ("send", "recv")

    @property
    def any_peer(self) -> bool:
        """It is a recv from any source, or a message whose peer the input does not give."""
        return self.is_message and self.peer is None

    @property
    def refused(self) -> bool:
        """The backend never took it, so it gave its number back."""
        return (
            self.status == "failed" and self.seq is None and not (self.any_peer or self.timed_out)
        )

    @property
    def timed_out(self) -> bool:
        return is_timeout(self.error)


def is_timeout(error: str | None) -> bool:
    """Whether an error says that the op was given up on, in Gloo's words or in NCCL's."""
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


class _ClockReading(NamedTuple):
    local_ns: int
    aligned_s: float  # the same instant, on the timeline's clock
    error_s: float


class Job:
    """One attempt of a job, as a diagnosis reads it.

    `events` has a few columns of each of the timeline's ops, and `rows` gives more of some.
    """

    def __init__(self, tables: Tables, timeline: Timeline) -> None:
        self.ops = ops = timeline.ops
        self.whole = tables  # with the events that a digest leaves out
        launches = frame_of_launches(ops.events.launches)
        left_out = tables.event_count - len(launches)
        self.tables = tables = tables.with_events(launches, left_out=left_out)
        calls = tables.calls.select(
            "rank",
            "times_exact",
            message=IS_MESSAGE,
            sends=pl.col("op") == "send",
            together=ENDS_TOGETHER,
            group=pl.col("group_id").hash(),
            # A rank can only be called absent from an op if all of the group number theirs alike.
            aligned=(pl.col("seq_aligned") & pl.col("group_id").is_not_null())
            .all()
            .over("group_id"),
        )
        self.threads = tables.calls.select(THREAD).to_series()  # by call
        peer = pl.Series(ops.events.peer)
        self.events = (
            launches.select(_LAUNCH_FIELDS)
            .hstack(calls[launches["call"]])
            .with_row_index("index")
            .with_columns(
                peer=pl.when(peer >= 0).then(peer),
                sequence_key=pl.Series(ops.numbering.sequences.ids, dtype=pl.Int64),
                operation=ops.numbering.operations.ids,
            )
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
        names = (name.removeprefix("size_") for name in Row._fields[:-5])
        own = events.select(
            "status",
            "aligned",
            "sequence_key",
            "index",
            actor_thread=self.threads.gather(events["call"]),
        )
        return list(map(Row._make, self.tables.events(names, own["index"]).hstack(own).iter_rows()))

    @cached_property
    def last_rows(self) -> dict[int, Row]:
        """The op that each rank launched last."""
        return {row.rank: row for row in self.rows(self.events[self._newest])}

    @cached_property
    def counts(self) -> pl.DataFrame:
        """The `count` of ops that a `rank` has launched in a `sequence_key`."""
        names = ["sequence_key", "rank", "message", "sends", "peer", "group", "seq"]
        parts = [self.events.select("aligned", *names).filter("aligned").drop("aligned")]
        if len(reached := self.tables.reached):
            groups = parts[0].filter(~pl.col("message")).drop("rank", "seq").unique("group")
            reached = reached.with_columns(group=pl.col("group_id").hash())
            parts.append(reached.join(groups, on="group").select(names))
        return (
            pl.concat(parts)
            .group_by("sequence_key", "rank")
            .agg(pl.col("message", "sends", "peer", "group").first(), count=pl.col("seq").max())
        )

    def launched_in(self, sequence_key: int) -> dict[int, int]:
        """By rank, the number of the last op that it launched in a sequence."""
        return self._counts_by_sequence.get(sequence_key, {})

    @cached_property
    def _counts_by_sequence(self) -> dict[int, dict[int, int]]:
        counts = self.counts.drop_nulls("count").group_by("sequence_key").agg("rank", "count")
        return {key: dict(zip(*pair, strict=True)) for key, *pair in counts.rows()}

    def last_finished(self, ranks: Collection[int]) -> list[Row]:
        """The last op that ended well on each of these ranks."""
        done = self.events.filter(pl.col("rank").is_in(list(ranks)), status="ok")
        return self.rows(done.unique("rank", keep="last", maintain_order=True))

    def samples(self, rank: int) -> Samples | None:
        row = self.last_rows.get(rank)
        process_index = self._process_indices.get(row.process if row else rank)
        return None if process_index is None else self.tables.samples(process_index)

    def process_index(self, rank: int) -> int:
        row = self.last_rows.get(rank)
        return self._process_indices[row.process if row else rank]

    def ranges(self, row: Row) -> pl.DataFrame:
        """Of the process that launched it."""
        process_index = self._process_indices[row.process]
        return self.tables.ranges(slice(process_index, process_index + 1))

    def has_asked_loader(self, after: Row, before: Row | None) -> bool | None:
        """Whether a rank asked a DataLoader for a batch between two ops. None if it uses none."""
        loads = self.ranges(after).filter(pl.col("name").str.starts_with(LOADER))["start_ns"]
        if (loads < after.launch_ns).sum() <= 1:
            return None
        later = loads.filter(loads >= after.launch_ns)
        return bool(len(later) if before is None else (later <= before.launch_ns).any())

    @cached_property
    def is_from_dumps(self) -> bool:
        """Whether all that is known of its ops is what a watchdog saw of them."""
        return len(self.tables.calls) > 0 and not self.tables.calls["times_exact"].any()

    @property
    def has_step_marks(self) -> bool:
        return self.ops.steps.is_marked

    def step_of(self, row: Row) -> int | None:
        """The step that the report has an op in, unless that number is only a guess.

        Inferred steps are counted from a record's first event, so that must be the job's first.
        """
        steps = self.ops.steps
        counted = steps.found and steps.sure and not self.tables.dropped
        if not (steps.is_marked or (counted and self.tables.stacks)):
            return None
        step = int(self.ops.step[row.position])
        return step if step >= 0 else None

    def step_at(self, rank: int, local_ns: int) -> int | None:
        """The step that the report has this instant in, if the record still has its boundaries."""
        if not self.has_step_marks:
            return None
        boundaries = self.ops.steps.boundaries
        rows = boundaries.rows_of(self.process_index(rank))
        steps, place = boundaries.step[rows], int(boundaries.end_ns[rows].searchsorted(local_ns))
        if not len(steps) or (place == 0 and steps[0] > 0):
            return None
        return int(steps[place]) if place < len(steps) else int(steps[-1]) + 1

    @cached_property
    def _process_indices(self) -> dict[int, int]:
        return {
            process.rank: process_index
            for process_index, process in enumerate(self.tables.processes)
        }

    def idle_s(self, rank: int) -> float | None:
        """From its last op until it was last seen."""
        return self.since_s(self.last_rows[rank]) if rank in self.last_rows else None

    def since_s(self, row: Row) -> float | None:
        """From an op until its rank was last seen."""
        process = self.processes[row.rank]
        if process.seen_ns is None:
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

    def last_threads(self, sequence_keys: pl.Series) -> dict[tuple[int, int], str]:
        """By sequence key and rank, the thread that launched the latest op."""
        events = self.events.filter(pl.col("sequence_key").is_in(sequence_keys.implode()))
        last = events.unique(["sequence_key", "rank"], keep="last")
        threads = self.threads.gather(last["call"])
        return dict(zip(last.select("sequence_key", "rank").rows(), threads, strict=True))

    def is_in_background(self, row: Row) -> bool:
        """Whether its thread runs beside a main thread that launches at least as many ops."""
        thread = row.actor_thread
        if thread == MAIN_THREAD:
            return False
        return self._ops_by_thread[row.rank, MAIN_THREAD] >= self._ops_by_thread[row.rank, thread]

    @cached_property
    def _ops_by_thread(self) -> Counter[tuple[int, str]]:
        counts = self.events.group_by("rank", thread=self.threads.gather(self.events["call"])).len()
        return Counter({(rank, thread): count for rank, thread, count in counts.rows()})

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
        origin_ns, origin_s, _ = self._clocks[self.processes[rank].clock]
        return origin_s + (local_ns - origin_ns) / 1e9

    def end_s(self, rank: int) -> float:
        return self.time_s(rank, self.processes[rank].seen_ns or 0)

    def slack_s(self, one: int, other: int) -> float:
        """Infinite between clocks that no op ties together, since wall clocks can be anywhere."""
        both = self.processes[one], self.processes[other]
        lag_s = max(each.lag_s + each.end_error_s for each in both)
        clocks = {each.clock for each in both}
        if len(clocks) == 1:
            return lag_s + _ONE_CLOCK_S
        return lag_s + max(_ALIGNED_S, sum(self._clocks[clock].error_s for clock in clocks))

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

    @cached_property
    def _clocks(self) -> dict[str, _ClockReading]:
        """Each clock at the job's end, which is where a diagnosis compares times.

        One that no op ties to the others is placed by its host's wall clock.
        """
        ops, processes = self.ops, {each.clock: each for each in self.tables.processes}
        if len(processes) == 1:
            return {
                name: _ClockReading(each.seen_ns or 0, 0, 0) for name, each in processes.items()
            }
        numbers, last_ns = np.arange(len(processes)), np.zeros(len(processes), np.int64)
        np.maximum.at(last_ns, ops.clock, ops.events.columns["launch_ns"].values)
        [aligned_s] = ops.clocks.align(numbers, Column.full(last_ns))
        errors_s = ops.clocks.errors_s(numbers)
        base, pairs = errors_s.argmin(), zip(last_ns.tolist(), processes.values(), strict=True)
        walls_ns = [local_ns + process.unix_offset_ns for local_ns, process in pairs]
        by_wall_s = aligned_s[base] + np.array([ns - walls_ns[base] for ns in walls_ns]) / 1e9
        times_s = np.where(np.isfinite(errors_s), aligned_s, by_wall_s)
        readings = map(_ClockReading, last_ns.tolist(), times_s.tolist(), errors_s.tolist())
        return dict(zip(processes, readings, strict=True))
