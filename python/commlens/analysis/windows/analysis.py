"""A run, made ready to be analysed window by window."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Integers
from commlens.analysis.timeline.all_to_all import parts_of
from commlens.analysis.timeline.building import Timeline, Window, build_timeline
from commlens.analysis.timeline.calls import RunArrays, arrays_of
from commlens.analysis.timeline.steps import RunSteps, inferred_steps, marked_steps
from commlens.analysis.windows.cutting import Windows
from commlens.analysis.windows.digest import Signs, digest_of, signs_of, thinned
from commlens.analysis.windows.summary import Summary, merge, summarise
from commlens.tables.job import Tables
from commlens.tables.store import NO_BOUND, FrameStore
from commlens.workers import Threads, Workers


class Outcome(NamedTuple):
    summary: Summary
    digest: Tables  # with enough of the events to tell whether `check` has a finding
    steps: list[Integers]  # in each window


class WindowedAnalysis:
    def __init__(
        self, tables: Tables, workers: Workers | None = None, window_events: int | None = None
    ) -> None:
        self.tables = tables
        self._workers = workers = workers or Threads()
        self.parts = parts_of(tables)
        self.arrays = arrays_of(tables, self.parts)
        self.iterations = marked_steps(tables, self.arrays)
        steps = float(self.iterations.count) if self.iterations else 0
        counts = np.array([marks.events for marks in tables.store.marks])
        if self.iterations is None and counts.any():
            lead = int(counts.astype(np.bool_).argmax())
            highs = (np.arange(len(counts)) == lead) * NO_BOUND
            excerpt = tables.store.excerpt(0 * highs, highs)
            [self.iterations] = workers.map(inferred_steps, self.arrays, [excerpt])
            if self.iterations:
                steps = self.iterations.count * (1 + tables.processes[lead].dropped / counts[lead])
        self.windows = Windows(tables, self.arrays, steps, workers, window_events)

    def timeline(self, window: int = 0) -> Timeline:
        return build_timeline(self.arrays, self.iterations, self.windows[window])

    def sum_up(self, tick: Callable[[int], None] = lambda windows: None) -> Outcome:
        signs = None if len(self.windows) == 1 else signs_of(self.tables, self.parts)
        digests, steps = [], []

        def summaries() -> Iterator[Summary]:
            shared = self.arrays, self.iterations, signs
            for summary, digest in self._workers.map(_analyse, shared, self.windows):
                tick(1)
                steps.append(summary.sums["steps"].keys["step"])
                if digest is not None:
                    digests.append(digest)
                    if sum(map(len, digests)) > 2 * len(digests[0]) + 50_000:
                        digests[:] = [thinned(pl.concat(digests))]
                yield summary

        summary, tables = merge(summaries()), self.tables
        if digests:
            launches = thinned(pl.concat(digests)).drop("pinned").sort("process", "number")
            tables = dataclasses.replace(
                tables, store=FrameStore(launches, self.arrays.ranks.tolist())
            )
        return Outcome(summary, tables, steps)


def _analyse(
    shared: tuple[RunArrays, RunSteps | None, Signs | None], window: Window
) -> tuple[Summary, pl.DataFrame | None]:
    arrays, iterations, signs = shared
    timeline = build_timeline(arrays, iterations, window)
    summary = summarise(timeline, has_steps=iterations is not None, exact=window.is_whole)
    return summary, None if signs is None else digest_of(timeline, signs)
