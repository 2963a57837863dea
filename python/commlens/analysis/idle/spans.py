"""Finds when each rank had no work, and when a whole world had none."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from commlens.analysis.arrays import Integers
from commlens.analysis.idle.requests import find_request_waits, roots_of
from commlens.analysis.idle.threads import OpThread
from commlens.record.waiting import waits_for_a_ray_task
from commlens.tables import ranges
from commlens.tables.job import Tables

NO_SPANS: Integers = np.zeros((0, 2), np.int64)
_LEAST_NS = 10**6  # handing a request on takes this long, so a shorter wait is part of the work
_MEASURED_RANKS = 32  # that stand for a larger world, since each costs a pass over its record


class IdleTime(NamedTuple):
    """When a whole world had no work."""

    spans_ns: Integers  # sorted, disjoint and on the first process's clock
    sites: frozenset[str]  # at which its ranks waited for work without saying so


def own_idle_ns(tables: Tables, process_index: int) -> Integers:
    """When a process said that it was idle, or was a Ray actor without a task."""
    process, spans = tables.processes[process_index], [NO_SPANS]
    if process.idle_ns:
        marked = tables.ranges(slice(process_index, process_index + 1)).filter(name=ranges.IDLE)
        spans += [marked.select("start_ns", "end_ns").to_numpy(), np.array([process.idle_ns])]
    if process.is_ray_worker and (thread := OpThread.of(tables, process_index)):
        # Samples place an edge to within their period, and no work must be taken for idleness.
        inner = np.array([thread.period_ns, -thread.period_ns])
        spans.append(thread.spans_ns[thread.has(waits_for_a_ray_task)] + inner)
    return union(np.concatenate(spans))


def find_idle_time(tables: Tables, other_turns_ns: Integers = NO_SPANS) -> IdleTime:
    """When some rank had no work, and the others had none either or were blocked in an op.

    `other_turns_ns` is when other worlds had their turns, on the first process's clock.
    """
    requests = {i: waits for i in roots_of(tables) if (waits := find_request_waits(tables, i))}
    count = len(tables.processes)
    marking = [index for index, each in enumerate(tables.processes) if each.idle_ns][:1]
    indices = sorted({*range(0, count, -(-count // _MEASURED_RANKS)), *requests, *marking})
    if not (
        marking or any(each.place for each in requests.values()) or len(own_idle_ns(tables, 0))
    ):
        return IdleTime(other_turns_ns, frozenset())
    offsets_ns, idle, quiet = tables.clock_offsets_ns(tables.processes[0]), [], []
    for index in indices:
        own = [
            own_idle_ns(tables, index),
            requests[index].spans_ns if index in requests else NO_SPANS,
        ]
        blocked = tables.launches_of(index)["blocked_start_ns", "blocked_end_ns"].drop_nulls()
        idle.append(np.concatenate(own) + offsets_ns[index])
        quiet.append(union(np.concatenate([*own, blocked.to_numpy()])) + offsets_ns[index])
    together = _covered([union(np.concatenate(idle)), *quiet], times=len(quiet) + 1)
    together = together[np.diff(together).ravel() >= _LEAST_NS]
    sites = frozenset(os.path.basename(each.place) for each in requests.values() if each.place)
    return IdleTime(union(np.concatenate([together, other_turns_ns])), sites)


def union(spans_ns: Integers) -> Integers:
    """Sorted and disjoint."""
    return _covered([spans_ns[spans_ns[:, 1] > spans_ns[:, 0]]], times=1)


def _covered(spans_ns: Sequence[Integers], times: int) -> Integers:
    edges_ns = np.concatenate(spans_ns).T.ravel()  # starts first, so that touching spans join
    order = np.argsort(edges_ns, kind="stable")
    inside = np.cumsum(np.where(order < len(order) // 2, 1, -1)) >= times
    return edges_ns[order][np.diff(inside, prepend=False)].reshape(-1, 2)
