"""Splits the iterations of a job whose worlds take turns, as in reinforcement learning.

A turn is a run of one kind of world's ops and phases. It lasts from the end of the turn before, as
a world computes before its first op. Worlds only count as taking turns if each is seen to wait
while another works.
"""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from commlens.analysis.arrays import Floats, Integers
from commlens.analysis.idle.cutting import without_idle
from commlens.analysis.idle.spans import NO_SPANS, find_idle_time, own_idle_ns
from commlens.analysis.idle.threads import OpThread
from commlens.record.waiting import waits_for_another_process
from commlens.tables.job import Tables
from commlens.tables.ranges import busy_within

_LEAST_TURNS = 3  # of the main world: one that may be its start-up, and two iterations
_LONG = 2  # times the median turn
_EDGE_PERIODS = 2  # of the sampler: more than the longest time between two of its looks


@dataclass(frozen=True)
class World:
    """One of a job's worlds. Its times are per iteration, and None unless the worlds take turns."""

    name: str | None
    size: int
    turn_s: float | None = None  # until its own last op, so less than a slower engine's
    idle_s: float | None = None
    turn_p50_s: float | None = None  # these two are of single turns
    turn_max_s: float | None = None
    long_turns: int | None = None
    tail_s: float | None = None  # what the long turns take beyond the median


@dataclass(frozen=True)
class Turns:
    """A job's worlds, and how they share an iteration."""

    worlds: tuple[World, ...]
    iterations: int | None = None
    iteration_s: float | None = None
    # Of the main world, on its first process's clock.
    idle_ns: Integers = field(default_factory=NO_SPANS.copy)


def while_busy(main: Tables, turns: Turns) -> Tables:
    """The world without its idle time, of which the other worlds' turns are part."""
    return without_idle(main, find_idle_time(main, turns.idle_ns))


def find_turns(main: Tables) -> Turns:
    worlds = [main, *main.other_worlds]
    plain = Turns(tuple(World(each.world, each.world_size) for each in worlds))
    if len(worlds) == 1:
        return plain
    offsets_ns = [each.clock_offsets_ns(main.processes[0])[0] for each in worlds]
    marks = pl.concat(
        pl.DataFrame({"at_ns": _marks_ns(each) + offset_ns}).with_columns(
            world=index, role=pl.lit(each.role, pl.String)
        )
        for index, (each, offset_ns) in enumerate(zip(worlds, offsets_ns, strict=True))
    ).sort("at_ns")
    # A full record has lost its first turns, and the others' are then left out too.
    firsts = marks.group_by("world").agg(pl.col("at_ns").min()).rows()
    since_ns = max((at_ns for index, at_ns in firsts if worlds[index].dropped), default=0)
    marks = marks.filter(pl.col("at_ns") >= since_ns).with_columns(turn=pl.col("role").rle_id())
    ends = marks.group_by("turn").agg(end_ns=pl.col("at_ns").max()).sort("turn")
    turns = (
        marks.group_by("turn", "world", "role")
        .agg(first_ns=pl.col("at_ns").min(), last_ns=pl.col("at_ns").max())
        .join(ends.select(pl.col("turn") + 1, start_ns="end_ns"), "turn", "left")
        .with_columns(pl.col("start_ns").fill_null(pl.col("first_ns")))
        .sort("turn")
    )
    own = [turns.filter(world=index) for index in range(len(worlds))]
    if len(own[0]) < _LEAST_TURNS:
        return plain
    spans, own_worlds = [], [index for index, each in enumerate(worlds) if not each.is_joined]
    for tables, offset_ns, ours in zip(worlds, offsets_ns, own, strict=True):
        idle_ns = NO_SPANS if tables.is_joined else own_idle_ns(tables, 0) + offset_ns
        others = turns.filter(pl.col("role") != tables.role, pl.col("turn") > ours["turn"].min())
        # This rank may itself be at work in a world that it has joined, so the others tell more.
        apart = others.filter(pl.col("world").is_in(own_worlds))
        others = apart if len(apart) else others
        theirs_ns = others.select("start_ns", "first_ns", "last_ns").to_numpy() - offset_ns
        if not tables.is_joined and not waits_during(
            theirs_ns, OpThread.of(tables, 0), idle_ns - offset_ns
        ):
            return plain
        spans.append(_turn_spans_ns(ours, idle_ns))
    from_ns, to_ns = spans[0][1, 1], spans[0][-1, 1]
    iterations = len(spans[0]) - 2
    iteration_s = float(to_ns - from_ns) / 1e9 / iterations
    lengths_s = [np.diff(s[(s[:, 1] > from_ns) & (s[:, 1] <= to_ns)]).ravel() / 1e9 for s in spans]
    return Turns(
        tuple(
            _world(*pair, iterations, iteration_s) for pair in zip(worlds, lengths_s, strict=True)
        ),
        iterations,
        iteration_s,
        np.column_stack([spans[0][:-1, 1], spans[0][1:, 0]]),
    )


def _marks_ns(tables: Tables) -> Integers:
    """Instants at which a world's first rank was at work. An op's launch may be a wait's start."""
    columns = [tables.launches_of(0)["end_ns"]]
    if not tables.is_joined:
        phases = tables.phases(slice(1)).filter(pl.col("phase") != "data")
        columns += [phases["end_ns"], phases["device_end_ns"]]
    return pl.concat(columns).drop_nulls().to_numpy()


def waits_during(turns_ns: Integers, thread: OpThread | None, idle_ns: Integers) -> bool:
    """Whether a rank waits in most of these turns, each a start and a first and last mark."""
    start_ns, first_ns, last_ns = turns_ns.T
    # Samples can't tell the very end of a turn from the next one, which may be this rank's own.
    clear_ns = last_ns - _EDGE_PERIODS * (thread.period_ns if thread else 0)
    times_ns = clear_ns.clip((start_ns + last_ns) // 2, (first_ns + last_ns) // 2)
    is_waiting = busy_within(idle_ns, times_ns, times_ns + 1) > 0
    if thread:
        is_waiting |= thread.has(waits_for_another_process)[thread.runs_at(times_ns)]
    return bool(2 * is_waiting.sum() >= len(times_ns))


def _turn_spans_ns(turns: pl.DataFrame, idle_ns: Integers) -> Integers:
    """A world that stays idle after the turn before waits for a process that runs no ops."""
    start_ns, first_ns, last_ns = turns.select("start_ns", "first_ns", "last_ns").to_numpy().T
    woke_ns = np.append(0, idle_ns[:, 1])[idle_ns[:, 1].searchsorted(first_ns, "right")]
    return np.column_stack([np.maximum(start_ns, woke_ns), last_ns])


def _world(tables: Tables, turns_s: Floats, iterations: int, iteration_s: float) -> World:
    lengths_s = np.array(turns_s if len(turns_s) else [0.0])
    turn_s, median_s = float(lengths_s.sum()) / iterations, float(np.median(lengths_s))
    long_s = lengths_s[lengths_s > _LONG * median_s]
    return World(
        name=tables.world,
        size=tables.world_size,
        turn_s=turn_s,
        idle_s=iteration_s - turn_s,
        turn_p50_s=median_s,
        turn_max_s=float(lengths_s.max()),
        long_turns=len(long_s),
        tail_s=float((long_s - median_s).sum()) / iterations,
    )
