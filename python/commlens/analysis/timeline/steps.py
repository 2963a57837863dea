"""Says how long each step took, and which step each event is in."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Floats, Groups, Integers
from commlens.analysis.timeline.calls import RunArrays
from commlens.analysis.timeline.clocks import Clocks
from commlens.analysis.timeline.events import Events
from commlens.analysis.timeline.matching import Matches
from commlens.analysis.timeline.period import find_step_ends
from commlens.record.column import Column
from commlens.tables.job import Tables
from commlens.tables.store import Excerpt


@dataclass(frozen=True)
class RunSteps:
    source: str
    count: int
    steps: Integers  # those whose length is known, in order
    lengths_s: Floats  # from one end to the next, unless starts are known
    # The ends on the lowest rank that has any, by which the steps of unmarked events are told.
    lead_slot: int
    lead_steps: Integers
    lead_ends_ns: Integers

    @property
    def durations(self) -> pl.DataFrame:
        return pl.DataFrame({"step": self.steps, "step_s": self.lengths_s})


def marked_steps(tables: Tables, arrays: RunArrays) -> RunSteps | None:
    if not (count := max(process.steps for process in tables.processes)):
        return None
    follows = (pl.col("step").diff() == 1) & (pl.col("rank").diff() == 0)
    start_ns = pl.coalesce("start_ns", pl.when(follows).then(pl.col("end_ns").shift()))
    timed = tables.steps.select("step", step_s=(pl.col("end_ns") - start_ns) / 1e9).drop_nulls()
    step = timed["step"].to_numpy()
    steps = Groups.of(step)
    lead = tables.steps.filter(pl.col("rank") == pl.col("rank").min()).sort("end_ns")
    return RunSteps(
        source=tables.step_source,
        count=count,
        steps=step[steps.firsts],
        lengths_s=steps.sum(timed["step_s"].to_numpy()) / steps.sizes,
        lead_slot=int(arrays.ranks.searchsorted(lead["rank"][0])) if len(lead) else 0,
        lead_steps=lead["step"].to_numpy(),
        lead_ends_ns=lead["end_ns"].to_numpy(),
    )


def inferred_steps(arrays: RunArrays, one_process: Excerpt) -> RunSteps | None:
    events = Events(one_process(), arrays)
    launch, start, end = (events.columns[name] for name in ("launch_ns", "start_ns", "end_ns"))
    begin_ns = np.where(start.valid, start.values, launch.values)
    kinds = events.lanes(lambda uses: (events.calls.phrase[uses.call], uses.peer)).ids
    sizes = np.maximum(events.calls.bytes, 0)[events.call]
    lasts = find_step_ends(kinds, sizes, (begin_ns - begin_ns[0]) / 1e9)
    if lasts is None:
        return None
    ends_ns = np.maximum.accumulate(np.where(end.valid, end.values, begin_ns)[lasts])
    steps, slot = np.arange(len(lasts)), int(events.slot[0])
    return RunSteps("inferred", len(lasts), steps[1:], np.diff(ends_ns) / 1e9, slot, steps, ends_ns)


def steps_of(
    events: Events, matches: Matches, begin: Floats, clocks: Clocks, iterations: RunSteps | None
) -> Integers:
    """-1 for none. A rank that marks no steps gets the lead's."""
    own = events.columns["step"]
    if iterations is None or not len(iterations.lead_steps) or own.valid.all():
        return np.where(own.valid, own.values, -1)
    clock = np.full(len(iterations.lead_steps), events.arrays.clocks[iterations.lead_slot])
    [ends] = clocks.align(clock, Column.full(iterations.lead_ends_ns))
    by_time = np.append(iterations.lead_steps, iterations.lead_steps[-1] + 1)[
        ends.searchsorted(begin)
    ]
    # A rank can enter a collective before the lead has left the last one, but it is one op in
    # one step. Ops that don't hold their ranks together stay in step with those around them.
    latest = matches.operations.max(by_time)[matches.operations.ids]
    by_time = np.where(events.is_message | events.future_taken, by_time, latest)
    return np.where(own.valid, own.values, by_time)
