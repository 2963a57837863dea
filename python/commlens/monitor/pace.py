"""Follows the length of a job's steps, and notices when they get longer for good."""

from collections import deque

import numpy as np

from commlens.analysis.arrays import Floats
from commlens.analysis.event_table import in_one_window
from commlens.analysis.steps.pace import SlowerFrom
from commlens.monitor.follower import Follower
from commlens.readers.records.file import Newest

# The short ones notice a clear change soon, and the long ones a small change in a noisy job.
_WINDOWS = (12, 18, 50, 150)
_REMEMBERED = 600
_LEAST_RATIO = 1.05  # of the medians
_LEAST_SCORE = 4.9  # standard deviations of a rank sum, which chance gives once in two million
_LEAST_EVENTS, _MOST_EVENTS, _LEAST_STEPS = 500, 200_000, 6


class SlowerSteps:
    """Compares the last steps with those before by their order alone, so a pause counts as one."""

    def __init__(self) -> None:
        self._steps: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED)
        self.slower: SlowerFrom | None = None  # until the steps are quick again

    def recent_s(self, count: int) -> list[float]:
        return [self._steps[-back][1] for back in range(min(count, len(self._steps)), 0, -1)]

    def add(self, step: int, length_s: float) -> None:
        self._steps.append((step, length_s))
        shortest = _WINDOWS[0]
        slower = self.slower
        if slower and np.median(self.recent_s(shortest)) < (slower.before_s + slower.after_s) / 2:
            self.slower = None
            self._keep_last(shortest // 2)
        lengths_s = np.fromiter((each for _, each in self._steps), float)
        for window in _WINDOWS:
            if len(lengths_s) >= window + shortest and _is_slower(lengths_s, window):
                count = _since_change(lengths_s, window)
                before_s, after_s = np.median(lengths_s[:-count]), np.median(lengths_s[-count:])
                self.slower = SlowerFrom(self._steps[-count][0], float(before_s), float(after_s))
                self._keep_last(count)
                return

    def _keep_last(self, count: int) -> None:
        self._steps = deque(list(self._steps)[-count:], _REMEMBERED)


def _is_slower(lengths_s: Floats, window: int) -> bool:
    """By the test of Mann and Whitney."""
    early_s, late_s = np.sort(lengths_s[:-window]), np.sort(lengths_s[-window:])
    if late_s[window // 2] < _LEAST_RATIO * early_s[len(early_s) // 2]:
        return False
    pairs = window * len(early_s)
    wins = early_s.searchsorted(late_s).sum()
    return bool(wins - pairs / 2 > _LEAST_SCORE * np.sqrt(pairs * (len(lengths_s) + 1) / 12))


def _since_change(lengths_s: Floats, window: int) -> int:
    middle_s = (np.median(lengths_s[:-window]) + np.median(lengths_s[-window:])) / 2
    newest_first = lengths_s[: _WINDOWS[0] // 2 : -1][: 2 * window]
    return int(np.cumsum(np.sign(newest_first - middle_s)).argmax()) + 1


class Pace:
    """From the first rank that runs ops: all ranks take as long over a step."""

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
        self.events_per_step = (events - tables.dropped) / len(steps.marks.step)
        ends_ns = steps.marks.end_ns[steps.marks.step.searchsorted(steps.steps)]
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
