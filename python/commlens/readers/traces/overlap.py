"""What a GPU computed while it communicated, which a trace shows kernel by kernel."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from commlens.readers.common import EventBuilder
from commlens.readers.traces.file import Trace
from commlens.readers.traces.ops import Rows
from commlens.record.column import Integers
from commlens.tables.ranges import busy_within

_STREAM_SLACK_NS = 500_000  # the most by which two streams' timestamps are taken to disagree
_QUEUED_NS = 30_000  # a kernel that starts this soon after another has waited for it


class Compute:
    """The kernels of a trace that don't communicate."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        kernels = np.frombuffer(trace.compute).reshape(-1, 3)
        self.intervals_ns = _union(trace, kernels[:, :2])
        by_launch = kernels[np.argsort(kernels[:, 2], kind="stable")]
        self._correlations, self._done_us = by_launch[:, 2], np.maximum.accumulate(by_launch[:, 1])

    def _busy_ns(self, intervals_ns: Integers) -> Integers:
        return busy_within(self.intervals_ns, intervals_ns[:, 0], intervals_ns[:, 1])

    def overlap_ns(self) -> tuple[int, int]:
        """How long the GPU communicated in the whole trace, and how much of that was hidden."""
        times_us = np.array([(kernel.start_us, kernel.end_us) for kernel in self._trace.kernels])
        intervals_ns = _union(self._trace, times_us.reshape(-1, 2))
        return int(np.diff(intervals_ns).sum()), int(self._busy_ns(intervals_ns).sum())

    def describe(self, events: Sequence[EventBuilder], rows: Sequence[Rows]) -> None:
        """Notes on each event how much was hidden, how much was exposed, and if it had to queue."""
        timed = [each for each in zip(events, rows, strict=True) if each[0].timing == "kernel"]
        timed.sort(key=lambda each: each[0].start_ns or 0)
        if not timed:
            return
        times_ns = np.array([(event.start_ns, event.end_ns) for event, _ in timed], np.int64)
        ahead_ns = np.append(0, np.maximum.accumulate(times_ns[:-1, 1]))
        times_ns[:, 0] = np.clip(ahead_ns, times_ns[:, 0], times_ns[:, 1])
        hidden = zip(timed, ahead_ns.tolist(), self._busy_ns(times_ns).tolist(), strict=True)
        for (event, op), before_ns, hidden_ns in hidden:
            if len(self.intervals_ns) or event.blocked_end_ns is None:
                self._see_blocking(event)
            event.hidden_ns = hidden_ns if len(self.intervals_ns) else None
            if 0 <= (event.start_ns or 0) - before_ns < _QUEUED_NS:
                event.ready_ns = self._ready_ns(event, op)

    def _ready_ns(self, event: EventBuilder, op: Rows) -> int | None:
        """An op follows the kernels that were launched before it."""
        correlation = op.kernels[0].args.get("correlation") if op.kernels else None
        if not isinstance(correlation, int) or not self._correlations.any():
            return None
        earlier = int(self._correlations.searchsorted(min(correlation, 2**62)))
        done_ns = self._trace.ns(self._done_us[earlier - 1]) if earlier else 0
        ready_ns = max(done_ns, event.launch_ns)
        return ready_ns if ready_ns < (event.start_ns or 0) - _QUEUED_NS else None

    def _see_blocking(self, event: EventBuilder) -> None:
        """An op is exposed from when the GPU has nothing else to run until the op ends."""
        assert event.start_ns is not None and event.end_ns is not None
        compute_ns = self.intervals_ns
        begun = int(np.searchsorted(compute_ns[:, 0], event.end_ns))

        def idle_since_ns(kernels: int) -> int:
            return max(event.start_ns or 0, int(compute_ns[kernels - 1, 1]) if kernels else 0)

        # Streams' timestamps differ a little, so the kernel that waited can seem to start early.
        early_ns = event.end_ns - int(compute_ns[begun - 1, 0]) if begun else _STREAM_SLACK_NS
        if early_ns < min(_STREAM_SLACK_NS, (event.end_ns - idle_since_ns(max(begun - 1, 0))) // 4):
            begun -= 1
        idle_from_ns = idle_since_ns(begun)
        event.future_taken, event.blocked_start_ns, event.blocked_end_ns = False, None, None
        if idle_from_ns < event.end_ns:
            event.blocked_start_ns, event.blocked_end_ns = idle_from_ns, event.end_ns


def _union(trace: Trace, times_us: NDArray[np.float64]) -> Integers:
    if not len(times_us):
        return np.empty((0, 2), np.int64)
    times_us = times_us[np.argsort(times_us[:, 0])]
    reach_us = np.maximum.accumulate(times_us[:, 1])
    opens = np.append(True, times_us[1:, 0] > reach_us[:-1])
    bounds_us = np.stack([times_us[opens, 0], reach_us[np.roll(opens, -1)]], axis=1)
    since_ns: Integers = np.rint((bounds_us - bounds_us[0, 0]) * 1000).astype(np.int64)
    return since_ns + trace.ns(bounds_us[0, 0])
