"""Gives each event the step that the report has it in, for `Run.events` and for exports.

A record only has the steps that its own process marked. The rest are found by the analysis.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Integers
from commlens.analysis.job.turns import find_turns, while_busy
from commlens.analysis.pipeline import Pipeline
from commlens.record.column import Column
from commlens.record.launches import Launches
from commlens.tables.job import Tables
from commlens.tables.store import Excerpt, Store
from commlens.workers import InTurn

_WINDOW_EVENTS, _EVENTS_PER_PROCESS = 100_000, 32  # about 50 MiB, which an export can spare


class _StepRuns(NamedTuple):
    """By rank, the numbers of the events at which its step changes, and the steps that begin."""

    by_rank: dict[int, tuple[Integers, Integers]]

    def steps_of(self, process: Integers, number: Integers) -> Column:
        """Takes events by process, as a store has them."""
        steps = np.full(len(number), -1)
        ranks, firsts = np.unique(process, return_index=True)
        for rank, rows in zip(ranks.tolist(), map(slice, firsts, [*firsts[1:], None]), strict=True):
            numbers, own = self.by_rank[rank]
            steps[rows] = np.append(-1, own)[numbers.searchsorted(number[rows], "right")]
        return Column(steps, steps >= 0)


class _SteppedStore:
    """Another store's events, with the report's steps."""

    def __init__(self, store: Store, runs: _StepRuns) -> None:
        self._store, self._runs, self.index = store, runs, store.index

    def excerpt(self, lows: Integers, highs: Integers) -> Excerpt:
        return functools.partial(_with_steps, self._store.excerpt(lows, highs), self._runs)

    def frame(self) -> pl.DataFrame:
        frame = self._store.frame()
        steps = self._runs.steps_of(frame["process"].to_numpy(), frame["number"].to_numpy())
        return frame.with_columns(step=pl.Series(steps.values).replace(-1, None))


def with_report_steps(world: Tables) -> Tables:
    """The same world, with a `step` for its events unless the report is unsure of its steps."""
    is_marked = all(each.steps for each in world.processes) and not world.steps_are_sampled
    if is_marked or not world.event_count:
        return world
    size = max(_WINDOW_EVENTS, _EVENTS_PER_PROCESS * len(world.processes))
    analysis = Pipeline(while_busy(world, find_turns(world)), InTurn(), size)
    if not (analysis.steps.found and analysis.steps.sure):
        return world
    changes = np.concatenate(list(_step_changes(analysis)))
    changes = changes[np.argsort(changes[:, 0], kind="stable")]
    bounds = changes[:, 0].searchsorted(np.arange(1, len(world.processes)))
    runs = {
        process.rank: (own[:, 1].copy(), own[:, 2].copy())
        for process, own in zip(world.processes, np.split(changes, bounds), strict=True)
    }
    return dataclasses.replace(world, store=_SteppedStore(world.store, _StepRuns(runs)))


def _step_changes(analysis: Pipeline) -> Iterator[Integers]:
    """By window, a process's index, an event's number and its step, wherever the step changes."""
    for window in range(len(analysis.windows)):
        ops = analysis.timeline(window).ops
        rows = np.column_stack([ops.events.process_index, ops.events.number, ops.step])[ops.own]
        yield rows[np.diff(rows[:, ::2], axis=0, prepend=-2).any(axis=1)]


def _with_steps(excerpt: Excerpt, runs: _StepRuns) -> Launches:
    columns, texts = excerpt()
    steps = runs.steps_of(columns["process"].values, columns["number"].values)
    return Launches(columns | {"step": steps}, texts)
