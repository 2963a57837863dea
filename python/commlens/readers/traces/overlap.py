"""What a GPU computed while it communicated, which a trace shows kernel by kernel."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from commlens.readers.common import EventBuilder
from commlens.readers.traces.events import stream_of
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
        kernels = trace.compute_table
        self.intervals_ns = _union(trace, _beside_communication_us(trace))
        self._starts_ns, self._ends_ns = (each.tolist() for each in self.intervals_ns.T)
        by_launch = kernels[np.argsort(kernels[:, 2], kind="stable")]
        self._correlations, self._done_us = (
            by_launch[:, 2].tolist(),
            np.maximum.accumulate(by_launch[:, 1]),
        )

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
            if self._trace.compute or event.blocked_end_ns is None:
                self._see_blocking(event)
            event.hidden_ns = min(max(hidden_ns, 0), 2**62) if self._trace.compute else None
            if 0 <= (event.start_ns or 0) - before_ns < _QUEUED_NS:
                event.ready_ns = self._ready_ns(event, op)

    def _ready_ns(self, event: EventBuilder, op: Rows) -> int | None:
        """An op follows the kernels that were launched before it."""
        correlation = self._trace.correlation_of(op.kernels[0]) if op.kernels else 0
        if not correlation or not any(self._correlations[-1:]):
            return None
        # A graph's kernels share one launch, which doesn't tell their order.
        launch = self._trace.launches.get(correlation)
        if launch and launch.of_graph:
            return None
        earlier = bisect.bisect_left(self._correlations, correlation)
        done_ns = self._trace.ns(self._done_us[earlier - 1]) if earlier else 0
        ready_ns = max(done_ns, event.launch_ns)
        return ready_ns if ready_ns < (event.start_ns or 0) - _QUEUED_NS else None

    def _see_blocking(self, event: EventBuilder) -> None:
        """An op is exposed from when the GPU has nothing else to run until the op ends."""
        assert event.start_ns is not None and event.end_ns is not None
        begun = bisect.bisect_left(self._starts_ns, event.end_ns)

        def idle_since_ns(kernels: int) -> int:
            return max(event.start_ns or 0, self._ends_ns[kernels - 1] if kernels else 0)

        # Streams' timestamps differ a little, so the kernel that waited can seem to start early.
        early_ns = event.end_ns - self._starts_ns[begun - 1] if begun else _STREAM_SLACK_NS
        if early_ns < min(_STREAM_SLACK_NS, (event.end_ns - idle_since_ns(max(begun - 1, 0))) // 4):
            begun -= 1
        idle_from_ns = idle_since_ns(begun)
        event.future_taken, event.blocked_start_ns, event.blocked_end_ns = False, None, None
        if idle_from_ns < event.end_ns:
            event.blocked_start_ns, event.blocked_end_ns = idle_from_ns, event.end_ns


def _beside_communication_us(trace: Trace) -> NDArray[np.float64]:
    """The times of the other kernels, less those in which their own stream was communicating.

    With programmatic dependent launch a kernel starts before the one ahead of it in its stream has
    ended, and then only waits for that. So it hides nothing.
    """
    by_stream = defaultdict(list)
    for kernel in trace.kernels:
        if (stream := stream_of(kernel)) is not None:
            by_stream[stream].append((kernel.start_us, kernel.end_us))
    kernels = trace.compute_table
    kernels = kernels[kernels[:, 3].argsort(kind="stable")]
    parts = []
    for own in np.split(kernels, np.flatnonzero(np.diff(kernels[:, 3])) + 1):
        taken = by_stream.get(int(own[0, 3])) if len(own) else None
        parts.append(_without(own[:, :2], np.array(taken)) if taken else own[:, :2])
    return np.concatenate(parts)


def _without(kept: NDArray[np.float64], taken: NDArray[np.float64]) -> NDArray[np.float64]:
    """The parts of some intervals that none of some others covers."""
    kept, taken = _merged(kept).ravel(), _merged(taken).ravel()
    edges = np.union1d(kept, taken)
    # A time lies in an interval if an odd number of bounds are at or before it.
    inside = (
        kept.searchsorted(edges[:-1], "right") % 2 > taken.searchsorted(edges[:-1], "right") % 2
    )
    return np.stack([edges[:-1][inside], edges[1:][inside]], axis=1)


def _merged(times: NDArray[np.float64]) -> NDArray[np.float64]:
    times = times[np.argsort(times[:, 0])]
    reach = np.maximum.accumulate(times[:, 1])
    opens = np.append(True, times[1:, 0] > reach[:-1])
    return np.stack([times[opens, 0], reach[np.roll(opens, -1)]], axis=1)


def _union(trace: Trace, times_us: NDArray[np.float64]) -> Integers:
    if not len(times_us):
        return np.empty((0, 2), np.int64)
    bounds_us = _merged(times_us)
    since_ns: Integers = np.rint((bounds_us - bounds_us[0, 0]) * 1000).astype(np.int64)
    return since_ns + trace.ns(bounds_us[0, 0])
