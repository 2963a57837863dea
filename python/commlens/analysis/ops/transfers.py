"""Divides each event's time into waiting for others, queueing and transfer."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from commlens.analysis.arrays import (
    Flags,
    Floats,
    Integers,
    coalesce,
    in_order,
    last_until,
    latest_earlier,
    only,
    scattered,
)
from commlens.analysis.ops.events import Events
from commlens.analysis.ops.matching import Matches
from commlens.record import layout

# An op has waited if it lasts twice the usual error of a clock. It was ended by a rank that seems
# to come within a tenth of that time after its end.
_LONG_S, _JUST_AFTER = 0.002, 0.1


class Times(NamedTuple):
    """The times of each op, in seconds on one clock. One that isn't known is NaN."""

    launch: Floats  # on the host
    ready: Floats  # when its actor reached it, after which a GPU may have had to queue it
    begin: Floats  # the start or else the launch, so never null
    start: Floats
    end: Floats
    blocked_start: Floats
    blocked_end: Floats


@dataclass(frozen=True)
class Transfers:
    """Each op's size, its bandwidth, and the parts of its duration.

    Its properties are worked out each time, since a window's memory is mostly such columns.
    """

    bytes: Integers  # of the operation, which is as large as its largest event
    moved: Floats  # over the bus
    late: Integers  # the last linked event to start before this one ended; or -1
    arrival: Floats  # its start, if no peer is missing
    all_ready: Floats  # the same or sooner: from then on it only queued
    seen_late: Flags  # of the linked events
    duration_s: Floats
    times: Times
    share_s: Floats  # of the time in which its group had ops in flight
    is_end_true: Flags

    @property
    def wait_s(self) -> Floats:
        return self.arrival - self.times.start

    @property
    def queue_s(self) -> Floats:
        return np.maximum(self.times.end - self.arrival - self.share_s, 0)

    @property
    def transfer_s(self) -> Floats:
        return np.minimum(self.share_s, np.maximum(self.times.end - self.arrival, 0))

    @property
    def algbw(self) -> Floats:
        return _rate(self.bytes, self.share_s)

    @property
    def busbw(self) -> Floats:
        return _rate(self.moved, self.share_s)

    @property
    def has_raw_busbw(self) -> Flags:
        return self.is_end_true & (self.moved > 0) & (self.duration_s > 0)

    @property
    def raw_busbw(self) -> Floats:
        return self.moved / only(self.has_raw_busbw, self.duration_s)


def split_transfers(events: Events, matches: Matches, times: Times) -> Transfers:
    calls, call, operations = events.calls, events.call, matches.operations
    size = calls.bytes[call]
    shared = ~events.is_message & (
        calls.op[call] == calls.op[call[operations.firsts]][operations.ids]
    )
    size = np.where(shared, operations.max(np.where(shared, size, -1))[operations.ids], size)
    moved = coalesce(calls.exchanged[call], only(size >= 0, size) * calls.bus_factor[call])

    start_ns, end_ns = events.columns["start_ns"], events.columns["end_ns"]
    timed = events.ok & start_ns.valid & end_ns.valid
    duration_s = only(timed, (end_ns.values - start_ns.values) / 1e9)
    late, linked_arrival = _arrivals(events, matches, times)
    seen_late = matches.linked & ~_end_is_true(events, times, linked_arrival)
    arrival = only(matches.matched, linked_arrival)
    share_s = _shares(
        events, np.flatnonzero(matches.matched & ~seen_late), arrival, times.end, moved
    )
    return Transfers(
        bytes=size,
        moved=moved,
        late=late,
        arrival=arrival,
        all_ready=arrival
        if times.ready is times.begin
        else np.minimum(arrival, operations.max(times.ready)[operations.ids]),
        seen_late=seen_late,
        duration_s=duration_s,
        times=times,
        share_s=share_s,
        is_end_true=_end_is_true(events, times, times.start),
    )


def _rate(size_bytes: Floats | Integers, time_s: Floats) -> Floats:
    return size_bytes / only((size_bytes > 0) & (time_s > 0), time_s)


def _arrivals(events: Events, matches: Matches, times: Times) -> tuple[Integers, Floats]:
    operations, linked, calls = matches.operations, matches.linked, events.calls
    late = operations.argmax(times.begin)[operations.ids]
    arrival, until = times.begin[late], np.maximum(times.start, times.end)
    left = linked & (arrival > until)
    if len(early := np.flatnonzero(left)):
        some = np.flatnonzero((operations.sum(left) > 0)[operations.ids])
        ids, last = operations.ids, late[early]
        late[early] = some[last_until(ids[some], times.begin[some], ids[early], until[early])]
        arrival[early] = times.begin[late[early]]

        # It can't have ended before its sources began, though the clocks say so.
        is_source = (calls.is_source & calls.synchronizes)[events.call]
        source = operations.argmax(np.where(is_source, times.begin, -np.inf))[ids[early]]
        bound = is_source[source] & (times.begin[source] > until[early])
        bound &= (calls.is_destination & calls.synchronizes)[events.call[early]]
        late[early[bound]], arrival[early[bound]] = source[bound], until[early[bound]]

        # Nor is it chance if a long op ends just as a rank on another clock comes to it.
        clock, lasted_s = events.arrays.clocks, until[early] - times.begin[early]
        freed = (clock[events.process_index[early]] != clock[events.process_index[last]]) & (
            lasted_s > _LONG_S
        )
        freed &= times.begin[last] - until[early] < _JUST_AFTER * lasted_s
        late[early[freed]], arrival[early[freed]] = last[freed], until[early[freed]]
    return np.where(linked, late, -1), only(linked, arrival)


def _end_is_true(events: Events, times: Times, begun: Floats) -> Flags:
    """An observed end counts only if the caller was already blocked: for half the time or more.

    On a GPU, an end is only called observed when it wasn't.
    """
    true: Flags = events.timing != layout.TIMINGS.index("observed")
    if true.all():
        return true
    watched = times.blocked_start - begun <= times.end - times.blocked_start
    return true | (watched & events.calls.on_host[events.call])


def _shares(events: Events, rows: Integers, arrival: Floats, end: Floats, moved: Floats) -> Floats:
    """Ops of a group that are in flight together share the time by their bytes.

    Nobody can see which of them the backend was working on, and each one's own span would count
    the others' time as its transfer.
    """
    sequence_keys = events.grouped_by(
        lambda keys: (
            keys.process_index,
            events.calls.group[keys.call],
            events.direction(keys.call),
        )
    )
    rows = rows[in_order(sequence_keys.ids.take(rows), arrival.take(rows))]
    arrival, end = arrival.take(rows), end.take(rows)
    opens = arrival >= latest_earlier(sequence_keys.ids.take(rows), end)
    shares_s = end - arrival
    if len(shared := np.flatnonzero(~opens | np.append(~opens[1:], False)[: len(opens)])):
        firsts, burst = np.flatnonzero(opens[shared]), np.cumsum(opens[shared]) - 1
        union_s = np.maximum.reduceat(end[shared], firsts) - arrival[shared[firsts]]
        weight = np.fmax(moved[rows[shared]], 1)
        shares_s[shared] = weight * (union_s / np.add.reduceat(weight, firsts))[burst]
    return scattered(len(events), rows, np.maximum(shares_s, 0))
