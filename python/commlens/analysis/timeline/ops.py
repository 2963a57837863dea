"""The `ops` table, which has a row for each rank's part in each op."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from commlens.analysis.arrays import Flags, Integers, coalesce
from commlens.analysis.ops.calls import RunArrays
from commlens.analysis.ops.clocks import Clocks, across_clocks
from commlens.analysis.ops.events import Events
from commlens.analysis.ops.matching import Matches, Unusable, match_events
from commlens.analysis.ops.transfers import Times, Transfers, split_transfers
from commlens.analysis.steps.event_steps import steps_of
from commlens.analysis.steps.run_steps import RunSteps
from commlens.tables.store import Excerpt

_TIMES = ("launch_ns", "start_ns", "end_ns", "blocked_start_ns", "blocked_end_ns")


@dataclass(frozen=True)
class Window:
    """A part of a run's events, with a margin of others on either side."""

    excerpt: Excerpt
    lows: Integers  # by process, the numbers of the events that belong to the window
    highs: Integers
    origins_ns: Integers  # by clock
    is_whole: bool


class Ops:
    """The ops of one window, by process and then oldest first, as columns of NumPy arrays.

    A column is worked out when it is first read, so an analysis pays only for those that it uses.
    """

    def __init__(self, arrays: RunArrays, steps: RunSteps, window: Window) -> None:
        self.events = events = Events(window.excerpt(), arrays)
        self.steps, self._origins_ns, self._is_whole = steps, window.origins_ns, window.is_whole
        low, high = window.lows[events.process_index], window.highs[events.process_index]
        self._in_window = (events.number >= low) & (events.number < high)

    def __len__(self) -> int:
        return len(self.events)

    @cached_property
    def own(self) -> Flags:
        """False for the ops in the window's margins, and in steps that the user did not choose."""
        return self._in_window & self.steps.is_chosen(self.step)

    @cached_property
    def clock(self) -> Integers:
        """The number of the clock that each op was recorded on."""
        return self.events.arrays.clocks[self.events.process_index]

    @cached_property
    def numbering(self) -> Matches:
        """The rows that are the same op on different ranks, by their sequence numbers alone."""
        return match_events(self.events)

    @cached_property
    def clocks(self) -> Clocks:
        """The offsets between the ranks' clocks, as far as these ops show them."""
        own = self.clock[self._in_window]
        base = int(own.min()) if len(own) and not self._is_whole else 0
        return Clocks(
            self.events, self.numbering, self._origins_ns, base, sampled=not self._is_whole
        )

    @cached_property
    def matches(self) -> Matches:
        """As `numbering`, without the ops between clocks that can't be aligned."""
        matches, operations = self.numbering, self.numbering.operations
        if not (lost := np.isinf(self.clocks.errors_s(self.clock))).any():
            return matches
        adrift = across_clocks(operations, self.clock) & (operations.sum(lost) > 0)
        return matches.without(matches.linked & adrift[operations.ids], Unusable.CLOCK_UNKNOWN)

    @cached_property
    def times(self) -> Times:
        """Each op's times, in seconds on one clock."""
        columns = self.events.columns
        recorded = (columns[name] for name in _TIMES)
        launch, start, end, *blocked = self.clocks.align(self.clock, *recorded)
        ready = begin = coalesce(start, launch)
        if columns["ready_ns"].valid.any():
            ready = np.fmin(self.clocks.align(self.clock, columns["ready_ns"])[0], begin)
        return Times(launch, ready, begin, start, end, *blocked)

    @cached_property
    def step(self) -> Integers:
        """The step of each op, or -1. In a run without steps it is the op's slice of the run."""
        return steps_of(self.events, self.numbering, self.times.begin, self.clocks, self.steps)

    @cached_property
    def transfers(self) -> Transfers:
        """Each op's time, split into waiting for other ranks, queueing and transfer."""
        return split_transfers(self.events, self.matches, self.times)
