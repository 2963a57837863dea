"""Follows the length of a job's steps, and notices when they get longer for good."""

from collections import deque

import numpy as np

from commlens.analysis.event_table import in_one_window
from commlens.analysis.steps.pace import SlowerFrom, find_slower_from
from commlens.monitor.follower import Follower
from commlens.readers.records.file import Newest

_REMEMBERED = 600  # steps, in which a change of a few percent shows even in a noisy job
# It looks after every step, and may wake somebody, so it waits for more steps than a report does.
_SLOWER_STEPS = 12
_SIGMAS = 5.5  # once in 50 million, since it tries hundreds of places at each of those looks
# It reads more of the newest events until it has enough steps to infer them surely, and no more
# than it can afford at each look.
_LEAST_EVENTS, _MOST_EVENTS, _LEAST_STEPS = 500, 200_000, 6


class SlowerSteps:
    """Applies the report's test for a slower job to the steps as they come."""

    def __init__(self) -> None:
        self._steps: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED)
        self.slower: SlowerFrom | None = None  # until the steps are quick again

    def recent_s(self, count: int) -> list[float]:
        return [self._steps[-back][1] for back in range(min(count, len(self._steps)), 0, -1)]

    def add(self, step: int, length_s: float) -> None:
        self._steps.append((step, length_s))
        if slower := self.slower:
            lately_s = np.median(self.recent_s(_SLOWER_STEPS))
            if lately_s < (slower.before_s + slower.after_s) / 2:
                self.slower = None
                self._forget_before(step - _SLOWER_STEPS // 2 + 1)
        steps, lengths_s = map(np.array, zip(*self._steps, strict=True))
        if found := find_slower_from(steps, lengths_s, _SLOWER_STEPS, _SIGMAS):
            self.slower = found
            self._forget_before(found.step)

    def _forget_before(self, step: int) -> None:
        while self._steps[0][0] < step:
            self._steps.popleft()


class Pace:
    """Follows the job's step time from the first rank that runs ops, as all ranks take as long."""

    def __init__(self) -> None:
        self.lengths = SlowerSteps()
        self.step: int | None = None  # the last that is known to have ended
        self.events_per_step: float | None = None
        self._source: str | None = None
        self._end_ns = self._events = 0
        self._wanted = _LEAST_EVENTS

    def catch_up(self, follower: Follower) -> None:
        process_index, events = next(((at, n) for at, n in enumerate(follower.events) if n), (0, 0))
        if events == self._events:
            return
        wanted = min(self._wanted + max(events - self._events, 0), _MOST_EVENTS)
        tables = follower.read(
            Newest(wanted, tail_only=True), slice(process_index, process_index + 1)
        )
        steps, self._events = in_one_window(tables).steps, events
        if not steps.found or len(steps.steps) < _LEAST_STEPS:
            self._wanted = min(2 * self._wanted, _MOST_EVENTS) if tables.dropped else self._wanted
        if not steps.found or not len(steps.steps):
            return
        if steps.source != self._source:
            self._source, self.lengths, self.step, self._end_ns = (
                steps.source,
                SlowerSteps(),
                None,
                0,
            )
        self.events_per_step = (events - tables.dropped) / len(steps.boundaries.step)
        ends_ns = steps.boundaries.end_ns[steps.boundaries.step.searchsorted(steps.steps)]
        # Unless the job marks them, the newest may yet turn out to go on.
        known = slice(None if steps.source == "marked" else -1)
        columns = steps.steps[known], steps.lengths_s[known], ends_ns[known]
        for step, length_s, end_ns in zip(*(each.tolist() for each in columns), strict=True):
            if end_ns - length_s * 1e9 / 2 < self._end_ns:
                continue
            is_warm = step >= steps.warmup or tables.dropped > 0
            if not steps.is_marked and self.step is None:
                step += round(tables.dropped / self.events_per_step)
            elif not steps.is_marked and self.step is not None:
                step = self.step + max(round((end_ns - self._end_ns) / 1e9 / length_s), 1)
            self.step, self._end_ns = step, end_ns
            if is_warm:
                self.lengths.add(step, length_s)
