"""All that is worked out per event, for the analyses to sum up."""

from dataclasses import dataclass

import numpy as np

from commlens.analysis.arrays import Flags, Integers, coalesce
from commlens.analysis.timeline.blocking import Blocking, find_blocking
from commlens.analysis.timeline.calls import RunArrays
from commlens.analysis.timeline.clocks import Clocks, across_clocks
from commlens.analysis.timeline.event_steps import steps_of
from commlens.analysis.timeline.events import Events
from commlens.analysis.timeline.matching import Matches, Unusable, match_events
from commlens.analysis.timeline.phases import Phases, Times, find_phases
from commlens.analysis.timeline.steps import RunSteps
from commlens.tables.store import Excerpt

_TIMES = ("launch_ns", "start_ns", "end_ns", "blocked_start_ns", "blocked_end_ns")


@dataclass(frozen=True)
class Window:
    """Some of a run's events, with a margin of others on either side."""

    excerpt: Excerpt
    lows: Integers  # by process, the numbers of its own events
    highs: Integers
    origins_ns: Integers  # by clock
    is_whole: bool


@dataclass(frozen=True)
class Timeline:
    events: Events
    own: Flags  # the others are in the window's margins, or in steps that were not chosen
    matches: Matches
    clock: Integers
    clocks: Clocks
    times: Times
    step: Integers  # or the slice, in a run without steps
    phases: Phases
    blocking: Blocking


def build_timeline(arrays: RunArrays, steps: RunSteps, window: Window) -> Timeline:
    events = Events(window.excerpt(), arrays)
    own = (events.number >= window.lows[events.slot]) & (events.number < window.highs[events.slot])
    matches = match_events(events)
    operations, clock = matches.operations, arrays.clocks[events.slot]
    base = int(clock[own].min()) if own.any() and not window.is_whole else 0
    clocks = Clocks(events, matches, window.origins_ns, base, sampled=not window.is_whole)
    if (lost := np.isinf(clocks.errors_s(clock))).any():
        adrift = across_clocks(operations, clock) & (operations.sum(lost) > 0)
        matches = matches.without(matches.linked & adrift[operations.ids], Unusable.CLOCK_UNKNOWN)

    moments = (events.columns[name] for name in _TIMES)
    launch, start, end, held_from, held_to = clocks.align(clock, *moments)
    ready = begin = coalesce(start, launch)
    if events.columns["ready_ns"].valid.any():
        ready = np.fmin(clocks.align(clock, events.columns["ready_ns"])[0], begin)
    times = Times(begin, start, end, held_from, held_to, ready)
    step = steps_of(events, matches, times.begin, clocks, steps)
    own &= steps.is_chosen(step)
    phases = find_phases(events, matches, times)
    blocking = find_blocking(events, times, phases, step if steps.found else np.full(len(step), -1))
    return Timeline(events, own, matches, clock, clocks, times, step, phases, blocking)
