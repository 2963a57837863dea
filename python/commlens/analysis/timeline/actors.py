"""Places each op relative to the actor that runs its rank's steps.

That actor is the GPU's compute stream, or else the training thread. A rank's other threads and
streams work beside it, and hold the step up only where it waits for them.
"""

from typing import NamedTuple

import numpy as np

from commlens.analysis.arrays import Flags, Floats, Integers, last_until, latest_earlier
from commlens.analysis.timeline.ops import Ops

# The most time between two ops that follow each other on side streams. It covers a small kernel
# between them, such as FSDP2's division, and the error of a polled CUDA event.
_HANDOVER_S = 0.0005


class Actors(NamedTuple):
    """How each row of `Ops` stands to the actor that runs its rank's steps."""

    in_background: Flags  # the steps go on beside it, whether or not its own caller is blocked
    reached: Floats  # when the step's actor was at the place where it launches the op
    follows: Integers  # the op whose end let this one start on a side stream, or -1


def find_actors(ops: Ops) -> Actors:
    in_background, reached = _on_other_threads(ops), ops.times.ready
    on_host = ops.events.calls.on_host[ops.events.call]
    if on_host.all():
        return Actors(in_background, reached, np.broadcast_to(np.int64(-1), len(ops)))
    if on_host.any():
        beside_gpu, reached = _host_ops_beside_gpu(ops, on_host)
        in_background |= beside_gpu
    return Actors(in_background, reached, _predecessors(ops, on_host))


def _on_other_threads(ops: Ops) -> Flags:
    """A thread that is blocked while its rank ends a step is not the one that runs the steps."""
    events, boundaries = ops.events, ops.steps.boundaries
    if not ops.steps.is_marked or not len(ops) or not np.ptp(events.calls.thread):
        return np.zeros(len(ops), np.bool_)
    began, ended = events.columns["blocked_start_ns"], events.columns["blocked_end_ns"]
    rows = np.flatnonzero(began.valid & events.calls.on_host[events.call])
    ends_ns, process = boundaries.end_ns.astype(np.float64), events.process_index[rows]
    until_ns = np.where(ended.valid, ended.values, np.where(events.ok, began.values, np.inf))
    last_ended = [
        last_until(boundaries.process_index, ends_ns, process, at_ns[rows].astype(np.float64))
        for at_ns in (began.values, until_ns)
    ]
    thread = events.calls.thread[events.call]
    # The thread of that name on the rank that the others wait for is never blocked for long.
    in_background = np.isin(thread, thread[rows[last_ended[0] != last_ended[1]]])
    return in_background & ~in_background.all()


def _host_ops_beside_gpu(ops: Ops, on_host: Flags) -> tuple[Flags, Floats]:
    """A host that waits in a Gloo op holds its GPU up only once the GPU has run out of work.

    Returns the ops that ended before some rank's GPU had, and when each op was reached.
    """
    times, operations = ops.times, ops.numbering.operations
    busy_until = np.where(on_host, -np.inf, np.fmax(times.ready, times.blocked_end))
    drained = np.where(on_host, latest_earlier(ops.events.process_index, busy_until), -np.inf)
    hidden = operations.sum(drained > times.end) > 0
    return hidden[operations.ids], np.maximum(times.ready, drained)


def _predecessors(ops: Ops, on_host: Flags) -> Integers:
    """An op on a side stream that got ready just as an earlier op ended was waiting for that.

    HSDP's all-reduce follows its reduce-scatter in this way, and so does an op whose stream shares
    a hardware queue with another's.
    """
    events, times = ops.events, ops.times
    follows = np.full(len(ops), -1)
    rows = np.flatnonzero(events.calls.on_side_stream[events.call])
    # A message whose end was only seen later has ended soon after its other rank came.
    end = np.where(ops.transfers.seen_late & events.is_message, ops.transfers.arrival, times.end)
    ended = np.flatnonzero(~on_host & ~np.isnan(end))
    if len(rows) and len(ended):
        process = events.process_index
        found = last_until(process[ended], end[ended], process[rows], times.ready[rows])
        earlier = ended[found]
        close = times.ready[rows] - end[earlier] <= _HANDOVER_S
        follows[rows] = np.where((found >= 0) & (earlier < rows) & close, earlier, -1)
    return follows
