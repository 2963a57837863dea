"""The `waits` table: when an op held up the actor that runs its rank's steps."""

from functools import cached_property

import numpy as np

from commlens.analysis.arrays import (
    Flags,
    Floats,
    Integers,
    coalesce,
    covered,
    known,
    last_until,
    latest_earlier,
    non_overlapping_duration,
    only,
)
from commlens.analysis.ops.events import Events
from commlens.analysis.ops.transfers import Times
from commlens.analysis.timeline.actors import Actors
from commlens.analysis.timeline.ops import Ops
from commlens.record import layout

# A profiler's row can end a scheduler's tick late. That is only assumed of an op 20 times as long.
_LATE_ROW_S, _LATE_ROW_SHARE = 0.004, 0.05


class Waits:
    """The time for which each row of `Ops` held its rank's step up, or NaN if it did not.

    The lengths count overlaps once, so their sum over a process is time that really passed.
    """

    def __init__(self, ops: Ops, actors: Actors) -> None:
        self._ops, self._actors, self._process = ops, actors, ops.events.process_index
        self.from_s, self.to_s, self.estimated = _blocked(ops, actors)

    @cached_property
    def blocked_s(self) -> Floats:
        return non_overlapping_duration(self._process, self.from_s, self.to_s)

    @cached_property
    def for_peers_s(self) -> Floats:
        """Blocked while waiting for another rank."""
        all_ready_s = np.minimum(self.to_s, self._ops.transfers.all_ready)
        return non_overlapping_duration(self._process, self.from_s, all_ready_s)

    @cached_property
    def in_flight_s(self) -> Floats:
        return non_overlapping_duration(self._process, self._ops.times.start, self._landed())

    @cached_property
    def active_s(self) -> Floats:
        """In flight with every rank there."""
        transfers = self._ops.transfers
        seen_end = only(~transfers.seen_late, self._ops.times.end)
        return non_overlapping_duration(self._process, transfers.arrival, seen_end)

    @cached_property
    def exposed_s(self) -> Floats:
        """In flight, with no compute going on beside it."""
        events, start, landed = self._ops.events, self._ops.times.start, self._landed()
        exposed_s, in_flight_s = self.blocked_s, self.in_flight_s
        overlap = (self.from_s < start) | (in_flight_s < landed - start)
        if (hidden := events.columns["hidden_ns"]).valid.any():
            alone_s = (in_flight_s - hidden.values / 1e9).clip(0)
            exposed_s = np.where(hidden.valid, alone_s, self.blocked_s)
        elif overlap.any() or events.future_taken.any() or self._actors.in_background.any():
            # A wait for one op, such as DDP's last bucket, is also a wait for those before it.
            is_all_blocked = (self.from_s <= start) & (self.to_s >= landed)
            rows = np.flatnonzero((in_flight_s > 0) & ~is_all_blocked)
            asked = self._process[rows], landed[rows] - in_flight_s[rows], landed[rows]
            covered_s = covered(self._process, self.to_s, self.blocked_s, *asked)
            exposed_s = in_flight_s.copy()
            exposed_s[rows] = covered_s
        return np.minimum(exposed_s, in_flight_s)

    def _landed(self) -> Floats:
        transfers = self._ops.transfers
        return coalesce(only(~transfers.seen_late, self._ops.times.end), transfers.arrival)


def _blocked(ops: Ops, actors: Actors) -> tuple[Floats, Floats, Flags]:
    """From when to when each op held its step's actor up, and whether that is an estimate."""
    events, times = ops.events, ops.times
    from_s, to_s = times.blocked_start.copy(), times.blocked_end.copy()
    # Where only NCCL's plugin has times, a synchronous op on the default stream still blocks it.
    if (by_kernel := events.timing == layout.TIMINGS.index("kernel")).any():
        rows = np.flatnonzero(by_kernel & events.calls.inline[events.call] & np.isnan(to_s))
        from_s[rows], to_s[rows] = times.start[rows], times.end[rows]
    estimated = np.zeros(len(ops), np.bool_)
    step = ops.step if ops.steps.found else np.full(len(ops), -1)
    rows, from_s[rows], to_s[rows] = _estimates(events, times, step)
    estimated[rows] = True
    rows, stalled_from, is_guess = _queue_stalls(ops, actors)
    stalls = ~(from_s[rows] <= stalled_from)
    rows = rows[stalls]
    from_s[rows], estimated[rows] = stalled_from[stalls], estimated[rows] | is_guess[stalls]
    to_s[rows] = np.fmax(to_s[rows], times.end[rows])
    # A host that got to an op before its GPU had run dry kept that waiting only from then on.
    rows = np.flatnonzero(actors.reached > times.ready)
    from_s[rows] = np.clip(actors.reached[rows], from_s[rows], to_s[rows])
    from_s[actors.in_background] = to_s[actors.in_background] = np.nan
    return from_s, to_s, estimated


def _queue_stalls(ops: Ops, actors: Actors) -> tuple[Integers, Floats, Flags]:
    """The ops for which the compute stream waited in the hardware queue, and from when.

    With one queue, an op on another stream that must wait for an earlier one holds back all that
    was launched after it. The flags mark the waits whose start is only an estimate.
    """
    events, calls = ops.events, ops.events.calls
    if not events.arrays.has_one_queue.any():
        return np.zeros(0, np.int64), np.zeros(0), np.zeros(0, np.bool_)
    has_one_queue, times = events.arrays.has_one_queue[events.process_index], ops.times

    # Such a wait began at the op before, if one call of a framework launched both with no compute
    # between, as HSDP does its two reductions.
    rows = np.flatnonzero((actors.follows >= 0) & has_one_queue)
    call, before = events.call[rows], events.call[rows - 1]
    at_once = (calls.caller_key[call] >= 0) & (calls.caller_key[call] == calls.caller_key[before])
    rows = rows[at_once & (calls.group[call] != calls.group[before])]

    # An op also waits for the one before it in its group. That shows in the compute stream, which
    # comes to its next op only once that one has ended. Both ends of this wait were timed.
    queued = 1 + np.flatnonzero((has_one_queue & ~calls.on_host[events.call])[1:-1])
    group, process = calls.group[events.call], events.process_index
    stalls = (group[queued] == group[queued - 1]) & (process[queued - 1] == process[queued + 1])
    stalls &= times.ready[queued] > times.begin[queued - 1]  # and so is not of the same batch
    ended = times.end[queued - 1]
    queued = queued[stalls & (times.ready[queued] < ended) & (ended <= times.ready[queued + 1])]
    return (
        np.append(actors.follows[rows], queued - 1),
        np.append(times.ready[rows - 1], times.ready[queued]),
        np.arange(len(rows) + len(queued)) < len(rows),
    )


def _estimates(events: Events, times: Times, step: Integers) -> tuple[Integers, Floats, Floats]:
    """For waits on futures that were not seen, as DDP's in traces and in older records.

    DDP waits after its last launch, until all of its buckets have ended. A burst is such ops of one
    forward pass or else one step, and without steps those that overlap. The rank can't have been
    blocked before the last op of any kind that it came to, or was held by, during the burst.
    """
    unseen = events.unwatched & events.ok & np.isnan(times.blocked_start)
    rows = np.flatnonzero(unseen & known(times.start + times.end))
    process_index, own_step, end = events.process_index[rows], step[rows], times.end[rows]
    if not len(rows):
        return rows, end, end
    # A trace's row ends on Gloo's thread, which may first have let the caller launch its next op.
    following = (rows + 1).clip(max=len(events) - 1)
    next_s, call = times.ready[following], events.call[rows]
    slack_s = np.minimum(_LATE_ROW_S, _LATE_ROW_SHARE * (end - times.start[rows]))
    is_late = (~events.calls.waits_seen & events.calls.on_host)[call] & (
        events.process_index[following] == process_index
    )
    is_late &= (next_s <= end) & (next_s > end - slack_s)
    end = np.where(is_late, np.nextafter(next_s, -np.inf), end)
    apart = times.start[rows] > latest_earlier(process_index, end)
    new_step = (np.diff(own_step, prepend=-2) != 0) | (np.diff(process_index, prepend=-1) != 0)
    new_step |= np.diff(events.columns["forward"].values[rows], prepend=-1) != 0
    # In a stock trace any op may be one that the caller waited for at once.
    by_overlap = (own_step < 0) | ~events.calls.waits_seen[events.call[rows]]
    firsts = np.flatnonzero(np.where(by_overlap, apart, new_step))
    lasts, burst_end = rows[np.append(firsts[1:], len(rows)) - 1], np.maximum.reduceat(end, firsts)

    latest = last_until(events.process_index, times.ready, events.process_index[lasts], burst_end)
    # A wait that only begins after the burst, as for DDP's map of used parameters, rules out none.
    seen_until = only(times.blocked_start[latest] < burst_end, times.blocked_end[latest])
    free_until = np.fmax(times.ready[latest], seen_until)
    held = (latest >= 0) & (free_until < burst_end) & (step[latest] == step[lasts])
    return lasts[held], free_until[held], burst_end[held]
