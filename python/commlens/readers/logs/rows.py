"""Makes thin tables of what a log says, so that it is diagnosed as a record is.

A rank's first timeout becomes a failed op, and its counters say how far it had come. A log has
no clock that ranks share, so each op begins at 0 and ends when its rank gave up.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import polars as pl

from commlens.readers import common
from commlens.readers.common import EventBuilder
from commlens.tables.groups import DEFAULT
from commlens.tables.job import Tables
from commlens.tables.log import Log, Timeout
from commlens.tables.ops import OPS
from commlens.tables.process import Process, ProcessState
from commlens.tables.schemas import REACHED_SCHEMA
from commlens.tables.store import FrameStore

_UNNAMED_OP = "an op"
_EVEN = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")  # in size, by rank
_MESSAGES = ("send", "recv")


def tables_of(log: Log, warnings: Sequence[str]) -> Tables:
    """A rank that the log is silent on gets no process, as one that left no record."""
    # A rank's later ops only time out because its first did.
    firsts = list({each.rank: each for each in reversed(log.timeouts)}.values())
    by_group: dict[str, list[Timeout]] = defaultdict(list)
    for timeout, group_id in zip(firsts, _group_ids(firsts), strict=True):
        by_group[group_id].append(timeout)
    counts = [each for each in log.counts if each.group in by_group]
    waiting = {each.rank for each in firsts}
    crashed = log.errors.keys() - waiting
    known = waiting | crashed | log.cut_off | {each.rank for each in log.counts}
    # A monitored barrier says who is absent, which leaves nothing to read into others' silence.
    silent = (log.named_absent or set(range(log.world_size))) - known

    events: dict[int, list[EventBuilder]] = {rank: [] for rank in sorted(known) or [0]}
    members = {}
    for group_id, timeouts in by_group.items():
        counted = {each.rank for each in counts if each.group == group_id}
        ranks = {each.rank for each in timeouts} | counted | crashed
        label = next((each.label for each in timeouts if each.label), None)
        is_subgroup = label not in (None, DEFAULT)
        # Only where most ranks have spoken does a silent one stand out as a subgroup's member.
        ranks |= silent if not is_subgroup or len(silent) < len(waiting) else set()
        ranks |= set() if is_subgroup else waiting
        members[group_id] = common.runs_of(sorted(ranks))
        size = len(ranks) if log.size_is_stated and not is_subgroup else None
        for event in _events(log, group_id, timeouts, waiting):
            event.group_id, event.group, event.group_size = group_id, label, size
            events[event.rank].append(event)

    launches, calls = common.frames_of(events)
    reached = [(each.rank, each.group, each.finished) for each in counts]
    return Tables(
        store=FrameStore(launches, list(events)),
        calls=calls.with_columns(times_exact=False, waits_seen=False),
        processes=tuple(_process(rank, has_crashed=rank in crashed) for rank in events),
        world_size=log.world_size,
        members=members,
        warnings=tuple(warnings),
        reached=pl.DataFrame(reached, REACHED_SCHEMA, orient="row"),
        log=log,
    )


def _process(rank: int, *, has_crashed: bool) -> Process:
    state, exit_code = (ProcessState.EXITED, 1) if has_crashed else (ProcessState.SAVED, None)
    return Process(rank, host="", clock="log", state=state, exit_code=exit_code)


def _group_ids(firsts: Sequence[Timeout]) -> Iterator[str]:
    """An op whose number can't be compared across ranks is matched only with those just like it."""
    places = [(each.group, each.group_rank) for each in firsts if each.group_rank is not None]
    # Two ranks with the same place in their groups can't be in the same one.
    are_distinct = len(set(places)) == len(places)
    # A timeout's group is named on another line, which may be lacking.
    named = {(each.op, each.seq): each.group for each in firsts if each.group}
    default = next((each.group for each in firsts if each.label == DEFAULT), None)
    for each in firsts:
        is_collective = each.op is None or (each.op in OPS and each.op not in _MESSAGES)
        if each.seq is not None and is_collective and are_distinct:
            yield each.group or named.get((each.op, each.seq)) or default or ""
        else:
            yield repr((each.group, each.op, each.seq, each.site))


def _events(
    log: Log, group_id: str, timeouts: Sequence[Timeout], waiting: set[int]
) -> Iterator[EventBuilder]:
    """The ops of one group that timed out, and those that other ranks count as unfinished."""
    names = {each.seq: each.op for each in timeouts if each.op}

    def event(rank: int, op: str | None, seq: int | None) -> EventBuilder:
        is_numbered = seq is not None  # only NCCL's lines are
        return EventBuilder(
            op=op or names.get(seq, _UNNAMED_OP),
            backend="nccl" if is_numbered else "gloo",
            origin="log",
            rank=rank,
            seq=seq,
            launch_ns=0,
            async_op=False,
            status="pending",
            timing="device" if is_numbered else "future",
            device="cuda" if is_numbered else "cpu",
        )

    for each in timeouts:
        failed = event(each.rank, each.op, each.seq)
        failed.status, failed.error = "failed", "it timed out"
        failed.site = failed.user_site = each.site
        failed.end_ns = None if each.waited_s is None else min(round(each.waited_s * 1e9), 2**62)
        if each.elements and each.op in _EVEN and max(each.elements) < 2**63:
            failed.input_shapes, failed.output_shapes = ([[count]] for count in each.elements)
        yield failed
    for count in log.counts:
        if (
            count.group == group_id
            and count.rank not in waiting
            and count.finished < count.launched
        ):
            yield event(count.rank, None, count.finished + 1)
