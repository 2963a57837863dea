"""Finds collectives that fit each other, and so end well, though they are not the same call."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.hangs import alignment
from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.hangs.sequences import Sequence, sequences_of
from commlens.analysis.ops.calls import THREAD

_EXAMINED = 16  # pairs of calls; each costs an alignment, and healthy jobs have a few that differ
# An op with a root is often called from one line there and from another elsewhere, as is a barrier.
_SYMMETRIC = pl.col("op").is_in(["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
# The threads of a pool take any task, so they count as one.
_POOL = THREAD.str.replace(r"_\d+$", "")


class OrderMismatch(NamedTuple):
    """An op at which ranks made the same calls in different orders, or from different threads."""

    field: str  # order or thread
    sides: list[list[Row]]
    at_fault: list[int]


def find_order_mismatches(job: Job) -> Iterator[OrderMismatch]:
    """Yields the first order mismatch of each group."""
    if not job.tables.stacks:
        return
    calls = job.tables.calls.with_columns(job.call_keys["key"], thread=_POOL)
    events = job.events.filter("aligned", ~pl.col("message"), pl.col("seq").is_not_null())
    events = events.select("index", "operation", "sequence_key", "seq", "rank", "call")
    threads = list(_of_threads(job, events, calls))
    yield from threads

    # DDP's join makes up for a rank's ops from lines of its own, and objects may have a root.
    calls = calls.select(
        "key",
        checked=_SYMMETRIC & pl.col("purpose").is_in(["dtensor", "grad_norm"]).fill_null(True),
    )
    events = events.hstack(calls[events["call"]])
    differing = (
        events.group_by("sequence_key", "seq")
        .agg(pl.col("checked").all(), low=pl.col("key").min(), high=pl.col("key").max())
        .filter("checked", pl.col("low") != pl.col("high"))
    )
    pairs = differing.sort("seq").unique(
        ["sequence_key", "low", "high"], keep="first", maintain_order=True
    )
    done = {each.sides[0][0].sequence_key for each in threads}
    for sequence_key, seq in pairs.select("sequence_key", "seq").head(_EXAMINED).rows():
        if sequence_key not in done and (
            reordering := _of_order(
                job, events.filter(sequence_key=pl.lit(sequence_key, pl.Int64), seq=seq)
            )
        ):
            done.add(sequence_key)
            yield reordering


def _sides(job: Job, events: pl.DataFrame, key: str) -> list[list[Row]]:
    parts = events.sort("rank").partition_by(key)
    return sorted((job.rows(job.events[part["index"]]) for part in parts), key=len)


def _of_threads(job: Job, events: pl.DataFrame, calls: pl.DataFrame) -> Iterator[OrderMismatch]:
    threads = calls.group_by("group_id", "rank").agg(pl.col("thread").n_unique())
    if not len(shared := threads.filter(pl.col("thread") > 1)["group_id"]):
        return
    events = events.hstack(calls.select("group_id", "thread", "op", "bytes")[events["call"]])
    events = events.filter(pl.col("group_id").is_in(shared.implode()))
    # A thread that only one rank has may stand in for another rank's main one.
    ranks = pl.col("rank").n_unique()
    events = events.with_columns(
        everywhere=ranks.over("sequence_key", "thread") == ranks.over("sequence_key")
    )
    crossed = pl.col("everywhere").all() | (pl.struct("op", "bytes").n_unique() > 1)
    events = events.filter(((pl.col("thread").n_unique() > 1) & crossed).over("operation"))
    for first in events.filter(
        pl.col("seq") == pl.col("seq").min().over("sequence_key")
    ).partition_by("sequence_key"):
        sides = _sides(job, first, "thread")
        yield OrderMismatch("thread", sides, job.members(sides[0][0]))


def _of_order(job: Job, events: pl.DataFrame) -> OrderMismatch | None:
    sides = _sides(job, events, "key")
    ours, theirs = sides[0][-1], sides[-1][-1]
    pair = sequences_of(job, ours.sequence_key, (ours.rank, theirs.rank), ours.seq or 0)
    if pair is None or (at := (ours.seq or 0) - pair[0].first_seq) < 0:
        return None
    if not _are_swapped(job, pair, at) and not _share_a_helper(job, pair, at):
        return None
    changed = [alignment.breaks_routine(each.calls[: at + 1]) for each in pair]
    at_fault = [sides[0], sides[-1]][changed.index(True)] if changed.count(True) == 1 else None
    rows = at_fault or [row for side in sides for row in side]
    return OrderMismatch("order", sides, sorted(row.rank for row in rows))


def _rows(job: Job, sequence: Sequence, at: int, count: int) -> list[Row]:
    return job.rows(job.events[sequence.indexes[at : at + count]])


def _are_swapped(job: Job, pair: list[Sequence], at: int) -> bool:
    """Within one step, and not as two branches of an `if` are, which ranks take as they please."""
    ours, theirs = (each.calls for each in pair)
    length = alignment.swapped_length(ours, theirs, at)
    if not length or not _in_one_step(job, pair[1], at, length):
        return False
    shared, done = min(len(ours), len(theirs)), 0
    involved = np.isin(ours[:shared], ours[at : at + length]) & (ours[:shared] != theirs[:shared])
    for place in np.flatnonzero(involved[: max(shared - length, 0)]).tolist():
        if place >= done:
            done = place + alignment.swapped_length(ours, theirs, place)
            if done - place != length:
                return False
    return True


def _in_one_step(job: Job, sequence: Sequence, at: int, length: int) -> bool:
    """Inferred steps hang on the job's timing, so the calls speak first.

    Had these been in two steps, the second step would go on with a call that is among them.
    """
    calls, following = np.split(sequence.calls[at : at + length + 1], [length])
    if not job.has_step_marks and len(following) and following[0] not in calls:
        return True
    return len({job.step_of(row) for row in _rows(job, sequence, at, length)}) == 1


def _share_a_helper(job: Job, pair: list[Sequence], at: int) -> bool:
    """Two ops in a row, which each rank asks of one helper from two lines of its own."""
    rows = [row for each in pair for row in _rows(job, each, at, 2)]
    calls = {call for each in pair for call in each.calls[at : at + 2].tolist()}
    stacks = [stack for row in rows if (stack := job.stack_of(row)) and stack.user_frames]
    # Ranks that were started in different ways differ in their outermost frames, and only there.
    callers = {tuple(stack.frames[place] for place in stack.user_frames[:2]) for stack in stacks}
    return len(calls) == len(callers) == 4 and len({(row.site, row.op) for row in rows}) == 1
