"""Recognises a server's waits for requests, where the job doesn't mark them.

A job that doesn't train waits, between its rounds, in the op that starts a round, while that op's
root sleeps. Such an op is a broadcast or a scatter, and of several it is the one that the root
takes longest to come to.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Integers
from commlens.analysis.idle.threads import OpThread
from commlens.record.stacks import Stack
from commlens.record.waiting import loads_data, waits_for_work
from commlens.tables.job import Tables
from commlens.tables.ranges import busy_within

_TRAINING = ("ddp_bucket", "ddp_setup", "fsdp_reduce", "zero_reduce")
STARTS_ROUNDS = pl.col("op").is_in(["broadcast", "scatter"]) & (
    pl.col("purpose").fill_null("object") == "object"
)
_LINE = pl.coalesce("user_site", "site", pl.lit(""))
_LEAST_SAMPLES = 3  # at one line, by which a sleep is told from a glimpse
_MOST_ROOTS = 16  # that are looked at. Each costs a pass over its record.


@dataclass(frozen=True)
class RequestWaits:
    """How one root waits for work."""

    line: str  # of the op that starts a round
    place: str | None  # the line at which it sleeps before that op; None if it has yet to
    spans_ns: Integers


def may_serve(tables: Tables) -> bool:
    trains = len(tables.optimizer_steps) or tables.calls["purpose"].is_in(_TRAINING).any()
    return bool(tables.sample_readers) and not trains


def roots_of(tables: Tables) -> list[int]:
    """The indices of the processes that may be waiting for requests, and don't say so."""
    if not may_serve(tables):
        return []
    ranks = set(tables.calls.filter(STARTS_ROUNDS, pl.col("root") == pl.col("rank"))["rank"])
    unmarked = (
        index
        for index, each in enumerate(tables.processes)
        if each.rank in ranks and each.is_sampled and not each.idle_ns
    )
    return list(unmarked)[:_MOST_ROOTS]


def place_of(stack: Stack | None) -> str | None:
    """A thread in a DataLoader waits for its batch, and not for work."""
    return None if not stack or loads_data(stack) else stack.user_site or stack.frames[0].site


def find_request_waits(tables: Tables, process_index: int) -> RequestWaits | None:
    """None unless the process is the root of an op that has started at least two rounds."""
    thread = _serving_thread(tables, process_index)
    return None if thread is None else _request_waits(tables, process_index, thread)


def _serving_thread(tables: Tables, process_index: int) -> OpThread | None:
    """The thread that launches a process's ops, unless that process trains."""
    thread = OpThread.of(tables, process_index)
    return None if thread is None or runs_backward(tables, process_index) else thread


def _request_waits(tables: Tables, process_index: int, thread: OpThread) -> RequestWaits | None:
    calls = tables.calls.select(
        line=_LINE, starts=STARTS_ROUNDS & (pl.col("root") == pl.col("rank"))
    )
    events = tables.launches_of(process_index)
    ops = events.select(
        "launch_ns", free_ns=pl.coalesce("end_ns", "launch_ns").cum_max().shift(1)
    ).hstack(calls[events["call"]])
    ops = ops.with_columns(
        is_new=pl.col("line").ne_missing(pl.col("line").shift(1)),
        free_ns=pl.min_horizontal("free_ns", "launch_ns"),
    )
    gaps = ops.filter("starts")
    lines = gaps.group_by("line").agg(
        rounds=pl.col("is_new").sum(), gap_ns=(pl.col("launch_ns") - pl.col("free_ns")).sum()
    )
    # Rounds without other ops are a server's only if its stack says so.
    has_known_wait = bool(thread.has(waits_for_work).any())
    lines = lines.filter((pl.col("rounds") >= 2) | (has_known_wait & (len(lines) == 1)))
    if lines.is_empty():
        return None
    line = lines.sort("gap_ns", "line")["line"][-1]
    gaps_ns = gaps.filter(line=line).select("free_ns", "launch_ns").to_numpy()
    place = _sleeping_place(thread, gaps_ns)
    if place is None or _peer_sleeps_too(tables, process_index, thread, place):
        return RequestWaits(line, None, gaps_ns[:0])
    there = thread.spans_ns[_is_at(thread, place)]
    elsewhere_ns = np.diff(gaps_ns).ravel() - busy_within(there, *gaps_ns.T)
    # What else the root did in a gap came first. Samples place that to within their period.
    gaps_ns[:, 0] += (elsewhere_ns - thread.period_ns).clip(0)
    return RequestWaits(line, place, gaps_ns[busy_within(there, *gaps_ns.T) > 0])


def is_waiting_for_requests(tables: Tables, process_index: int, line: str | None) -> bool:
    """Whether a root that others wait for, in an op at this line, is asleep for want of work."""
    if not may_serve(tables) or tables.processes[process_index].idle_ns:
        return False
    if (thread := _serving_thread(tables, process_index)) is None:
        return False
    # A loop that polls is now and then at another line, so the last second decides.
    recent = thread.spans_ns.clip(thread.spans_ns[-1, 1] - 10**9)
    lengths_ns = np.diff(recent).ravel() * thread.is_asleep
    stack = thread.stacks[np.bincount(thread.which, lengths_ns).argmax()]
    if not lengths_ns.any():
        return False
    if (waits := _request_waits(tables, process_index, thread)) is None:
        return waits_for_work(stack)
    slept_there = waits.place is not None and waits.place == place_of(stack)
    return line in (None, waits.line) and (
        slept_there or (waits_for_work(stack) and not waits.place)
    )


def runs_backward(tables: Tables, process_index: int) -> bool:
    return "backward" in tables.phases(slice(process_index, process_index + 1))["phase"]


def _is_at(thread: OpThread, place: str) -> Flags:
    return thread.has(lambda stack: place_of(stack) == place) & thread.is_asleep


def _sleeping_place(thread: OpThread, gaps_ns: Integers) -> str | None:
    """The line at which the thread sleeps for most of these gaps, if there is one."""
    within_ns = busy_within(gaps_ns, *thread.spans_ns.T) * thread.is_asleep
    by_place: dict[str | None, float] = {}
    for stack, time_ns in zip(thread.stacks, np.bincount(thread.which, within_ns), strict=True):
        by_place[place_of(stack)] = by_place.get(place_of(stack), 0) + time_ns
    place = max(by_place, key=by_place.__getitem__)
    least_ns = max(np.diff(gaps_ns).sum() / 2, _LEAST_SAMPLES * thread.period_ns)
    return place if by_place[place] >= least_ns else None


def _peer_sleeps_too(tables: Tables, process_index: int, thread: OpThread, place: str) -> bool:
    """Then that line is work that all ranks do, and the root is merely slower at it."""
    peer = OpThread.of(tables, (process_index + 1) % len(tables.processes))
    if peer is None or len(tables.processes) == 1:
        return False
    ours, theirs = (
        np.diff(each.spans_ns[_is_at(each, place) & ~each.has(_is_in_an_op)]).sum()
        for each in (thread, peer)
    )
    return bool(theirs > max(ours / 50, _LEAST_SAMPLES * peer.period_ns))


def _is_in_an_op(stack: Stack | None) -> bool:
    return stack is not None and "torch/distributed/" in (stack.frames[0].library or "")
