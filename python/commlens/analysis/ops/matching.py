"""Finds the events, one per rank, that are the same collective or the two ends of a message."""

import dataclasses
import enum
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from commlens.analysis.arrays import Flags, Groups, Integers
from commlens.analysis.ops.events import CallKeys, Events
from commlens.analysis.ops.sequence_keys import with_source
from commlens.record import layout


class Unusable(enum.IntEnum):
    """The reason why an event has no transfer time. 0 means that it has one."""

    PENDING = 1
    FAILED = 2
    UNTIMED = 3
    UNNUMBERED = 4
    PEERS_MISSING = 5
    MISMATCHED = 6
    CLOCK_UNKNOWN = 7
    END_SEEN_LATE = 8


@dataclass(frozen=True)
class Matches:
    """Says which events are the same op on different ranks, and which can be compared."""

    operations: Groups  # an event without a number to go by is alone in one
    sequences: Groups  # what is numbered together
    numbered: Flags
    unusable: NDArray[np.uint8]
    matched: Flags  # all of the operation's events are there, and timed
    linked: Flags  # or at least two are, and the others have no record of it

    def without(self, events: Flags, reason: Unusable) -> "Matches":
        """Takes whole operations."""
        unusable = np.where(events & self.matched, np.uint8(reason), self.unusable)
        return dataclasses.replace(
            self, unusable=unusable, matched=self.matched & ~events, linked=self.linked & ~events
        )


def match_events(events: Events) -> Matches:
    calls, columns = events.calls, events.columns
    numbered = calls.aligned[events.call] & columns["seq"].valid
    numbered &= ~events.is_message | (events.peer >= 0)

    def lane_keys(uses: CallKeys) -> tuple[Integers, ...]:
        sequence_key, any_source = calls.sequence_key[uses.call], calls.peer[uses.call] != uses.peer
        return (np.where(any_source, with_source(sequence_key, uses.peer), sequence_key),)

    sequence_keys = events.grouped_by(lane_keys)
    operations = _operations(sequence_keys, columns["seq"].values, numbered)

    # The later a reason is written, the more it counts.
    unusable = np.zeros(len(events), np.uint8)
    unusable[~numbered] = Unusable.UNNUMBERED
    unusable[~(columns["start_ns"].valid & columns["end_ns"].valid)] = Unusable.UNTIMED
    unusable[events.status == layout.PENDING] = Unusable.PENDING
    unusable[events.status == layout.FAILED] = Unusable.FAILED
    sound = unusable == 0

    def in_any(flawed: Flags) -> Flags:
        if not flawed.any():
            return flawed
        return np.asarray((operations.sum(flawed) > 0).take(operations.ids) & sound)

    op = calls.op[events.call]
    unusable[in_any((op != op[operations.firsts][operations.ids]) & ~events.is_message)] = (
        Unusable.MISMATCHED
    )
    unusable[in_any(~sound)] = Unusable.PEERS_MISSING
    sizes, parties = operations.sizes[operations.ids], calls.parties[events.call]
    linked = (unusable == 0) & (sizes > 1) & (sizes < parties)
    unusable[in_any(sizes != parties)] = Unusable.PEERS_MISSING
    matched = unusable == 0
    return Matches(operations, sequence_keys, numbered, unusable, matched, linked | matched)


def _operations(sequence_keys: Groups, seq: Integers, numbered: Flags) -> Groups:
    """Lays the sequence_keys' numbers end to end, so that the keys lie close together."""
    highest = sequence_keys.max(np.where(numbered, seq, 0))
    lowest = np.minimum(sequence_keys.min(np.where(numbered, seq, 2**62)), highest)
    lengths = highest - lowest + 1
    if lengths.sum(dtype=np.float64) < 2**60 and (lengths > 0).all():
        keys = seq + (np.cumsum(lengths) - lengths - lowest)[sequence_keys.ids]
    else:
        keys = Groups.of(sequence_keys.ids, seq).ids
    alone = np.flatnonzero(~numbered)
    keys[alone] = -1 - np.arange(len(alone))
    return Groups.of(keys)
