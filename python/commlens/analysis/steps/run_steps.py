"""Finds a run's steps, and how long each took."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Floats, Groups, Integers
from commlens.analysis.steps.boundaries import UNKNOWN_NS, StepBoundaries
from commlens.analysis.steps.lead import LeadSteps
from commlens.analysis.steps.pace import count_warmup
from commlens.errors import InputError
from commlens.wording import numbers_text


@dataclass(frozen=True)
class RunSteps:
    """A run's steps and their lengths.

    A run in which none are found is cut into slices instead, for the simulation to go by.
    """

    source: str | None
    count: int
    boundaries: StepBoundaries  # of inferred steps and slices, the lead's only
    lead_process: int  # whose ends tell the steps of the ranks that have none
    steps: Integers  # those whose length is known, in order
    lengths_s: Floats  # from one end to the next, unless starts are known
    between_s: Floats  # the part of that before the step began
    idle_s: Floats  # the time without work that has been taken out of that
    main_call: Integers  # that moves most of the lead's bytes in the step, or -1
    warmup: int = 0  # the first step after the warm-up
    microbatches: int | None = None
    sure: bool = True
    closing_line: int | None = None  # of the ops that end an inferred step, and begin none
    chosen: range | None = None  # by the user

    @property
    def found(self) -> bool:
        return self.source is not None

    @property
    def is_marked(self) -> bool:
        return self.source not in (None, "inferred")

    @property
    def steady(self) -> Flags:
        """Which of `steps` the figures are of: not the warm-up, unless nothing else was chosen."""
        chosen = self.is_chosen(self.steps)
        warm = chosen & (self.steps >= self.warmup)
        return warm if warm.any() else chosen

    @property
    def steady_numbers(self) -> Integers:
        return self.steps[self.steady]

    def places_of(self, times_ns: Integers) -> Integers:
        """Where in `steps` these times of the lead's fall. Those in none get its length."""
        own = self.boundaries.rows_of(self.lead_process)
        ends_ns = np.maximum.accumulate(self.boundaries.end_ns[own])
        numbers = np.append(self.boundaries.step[own], -1)[ends_ns.searchsorted(times_ns)]
        places = self.steps.searchsorted(numbers)
        return np.where(np.append(self.steps, -2)[places] == numbers, places, len(self.steps))

    def is_chosen(self, step: Integers) -> Flags:
        if self.chosen is None:
            return np.ones(len(step), np.bool_)
        return (step >= self.chosen.start) & (step < self.chosen.stop)

    @property
    def durations(self) -> pl.DataFrame:
        """Of the chosen steps, with the warm-up."""
        wanted = self.is_chosen(self.steps) & self.found
        return pl.DataFrame({"step": self.steps[wanted], "step_s": self.lengths_s[wanted]})

    def choose(self, steps: range | None, last: int | None) -> "RunSteps":
        """Those in a range, or the last few, or the last few in a range."""
        if steps is None and last is None:
            return self
        if last is not None and last < 1:
            raise InputError(f"the last {last} steps are none")
        if steps is not None and steps.step != 1:
            raise InputError(f"the steps of {steps} don't follow each other")
        known = np.unique(self.boundaries.step)
        if not self.found or not len(known):
            raise InputError("no steps were found to choose from; mark them with commlens.step()")
        wanted = known[dataclasses.replace(self, chosen=steps).is_chosen(known)][-(last or 0) :]
        if not len(wanted):
            raise InputError(f"the run has only {numbers_text('step', known.tolist())}")
        return dataclasses.replace(self, chosen=range(wanted[0], wanted[-1] + 1))


def find_steps(
    boundaries: StepBoundaries | None, process_index: int, lead: LeadSteps | None, *, is_done: bool
) -> RunSteps:
    """From the job's marks if it has any, and from the lead's ops if those were read.

    `is_done` says that the lead has exited with status 0.
    """
    if lead is None:
        none = np.zeros(0, np.int64)
        boundaries = boundaries or StepBoundaries("", 0, none, none, none, none)
        return _with_warmup(_run_steps(boundaries.source or None, boundaries, process_index, None))
    ends_ns = lead.columns.end_ns
    if boundaries is None:
        count = len(ends_ns)
        columns = np.full(count, process_index), np.arange(count), np.full(count, UNKNOWN_NS)
        boundaries = StepBoundaries("inferred", count, *columns, ends_ns)
        if not lead.found:
            return _with_warmup(_run_steps(None, boundaries, process_index, None))
    boundaries = _with_skipped(boundaries, process_index, ends_ns[lead.columns.is_skipped])
    found = _run_steps(boundaries.source, boundaries, process_index, lead)
    if boundaries.source in ("marked", "optimizer") and lead.uses_gpu:
        found = found if is_done else _finished_on_gpu(found, lead)
        found = _by_the_gpu(found, lead.columns.reached_ns, process_index)
    numbers, main_call = boundaries.step[boundaries.rows_of(process_index)], found.main_call.copy()
    known = np.isin(numbers, found.steps)
    main_call[found.steps.searchsorted(numbers[known])] = lead.columns.main_call[known]
    found = dataclasses.replace(
        found, main_call=main_call, sure=lead.sure, closing_line=lead.closing_line
    )
    return _with_warmup(found, int(numbers[lead.settled]) if lead.settled else 0)


def _with_warmup(steps: RunSteps, settled_step: int = 0) -> RunSteps:
    """The warm-up lasts until both the lengths of the steps and the lead's ops have settled."""
    boundaries = steps.boundaries
    warmup = int(boundaries.step.min()) if len(boundaries.step) else 0
    # A record that begins late has no warm-up in it, but a profile's first steps can be one.
    if len(steps.steps) and (boundaries.is_sample or (steps.found and warmup == 0)):
        slow = 0 if boundaries.are_served else count_warmup(steps.lengths_s)
        warmup = max(int(steps.steps[slow]), settled_step)
    return dataclasses.replace(steps, warmup=warmup)


def _finished_on_gpu(steps: RunSteps, lead: LeadSteps) -> RunSteps:
    """Hosts that run ahead also mark steps that the GPUs never finish. Those have no length."""
    # A later op that has finished shows that the GPU got past one that failed or was left open.
    stuck_ns = lead.unfinished_ns[lead.unfinished_ns >= lead.last_ok_ns].min(initial=2**62)
    own = steps.boundaries.rows_of(steps.lead_process)
    finished = steps.boundaries.step[own][steps.boundaries.end_ns[own] <= stuck_ns]
    kept = steps.steps <= finished.max(initial=-1)
    return dataclasses.replace(
        steps,
        steps=steps.steps[kept],
        lengths_s=steps.lengths_s[kept],
        between_s=steps.between_s[kept],
        idle_s=steps.idle_s[kept],
        main_call=steps.main_call[kept],
    )


def _by_the_gpu(steps: RunSteps, reached_ns: Integers, process_index: int) -> RunSteps:
    """A host that runs ahead marks a step before its GPU has come to the step's last op.

    How far before changes from step to step and from rank to rank, so the lead's GPU gives the
    lengths.
    """
    own = steps.boundaries.rows_of(process_index)
    numbers, marked_ns = steps.boundaries.step[own], steps.boundaries.end_ns[own]
    ends_ns = np.maximum(marked_ns, reached_ns)
    follows, lengths_s = np.diff(numbers) == 1, steps.lengths_s.copy()
    follows &= np.isin(numbers[1:], steps.steps)
    lengths_s[steps.steps.searchsorted(numbers[1:][follows])] = np.diff(ends_ns)[follows] / 1e9
    # Time between steps is taken from a host's mark, after which the GPU may still have had work.
    plain_s = lengths_s[steps.between_s == 0]
    between_s = np.minimum(
        steps.between_s, (lengths_s - np.median(plain_s) if len(plain_s) else lengths_s).clip(0)
    )
    return dataclasses.replace(steps, lengths_s=lengths_s, between_s=between_s)


def _with_skipped(
    boundaries: StepBoundaries, process_index: int, ends_ns: Integers
) -> StepBoundaries:
    """The other ranks get no end for a skipped step, and only leave its number out."""
    if not len(ends_ns):
        return boundaries
    own = boundaries.rows_of(process_index)
    places = boundaries.end_ns[own].searchsorted(ends_ns)
    before = boundaries.step[own][places]
    rows, renumbered = (
        own.start + places,
        boundaries.step + before.searchsorted(boundaries.step, "right"),
    )
    return StepBoundaries(
        boundaries.source,
        boundaries.count + len(ends_ns),
        process_index=np.insert(boundaries.process_index, rows, process_index),
        step=np.insert(renumbered, rows, before + np.arange(len(before))),
        start_ns=np.insert(boundaries.start_ns, rows, UNKNOWN_NS),
        end_ns=np.insert(boundaries.end_ns, rows, ends_ns),
    )


def _run_steps(
    source: str | None,
    boundaries: StepBoundaries,
    process_index: int,
    lead: LeadSteps | None,
) -> RunSteps:
    follows = (np.diff(boundaries.step, prepend=-2) == 1) & (
        np.diff(boundaries.process_index, prepend=-1) == 0
    )
    starts_ns = np.where(
        boundaries.start_ns == UNKNOWN_NS, np.roll(boundaries.end_ns, 1), boundaries.start_ns
    )
    timed = follows | (boundaries.start_ns != UNKNOWN_NS)
    each = Groups.of(boundaries.step[timed])
    steps = boundaries.step[timed][each.firsts]
    lengths_s = each.sum((boundaries.end_ns - starts_ns)[timed] / 1e9) / each.sizes

    between_s = np.zeros(len(steps))
    if lead is not None:
        own = boundaries.rows_of(process_index)
        found_s = lead.columns.between_s[follows[own]]
        between_s[steps.searchsorted(boundaries.step[own][follows[own]])] = found_s
        between_s = np.minimum(between_s, lengths_s)
    lead_process = (
        process_index
        if process_index in boundaries.process_index
        else int(boundaries.process_index[:1].sum())
    )
    return RunSteps(
        source,
        boundaries.count,
        boundaries,
        lead_process,
        steps,
        lengths_s,
        between_s,
        np.zeros(len(steps)),
        np.full(len(steps), -1),
        microbatches=lead.microbatches if lead else None,
    )
