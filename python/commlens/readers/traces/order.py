"""Matches ops across ranks by their order, where the traces name no group or give no number.

Each class looks at one rank after the other, and keeps only what it needs to compare the next with.
Its `apply` then fills in what it found, as a rank's events pass by again.
"""

import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from commlens.readers.traces.events import Period, TraceEvent
from commlens.tables.groups import WORLD

_SLACK_NS = 1_000_000  # by which two traces' clocks may drift apart
_LEAST_TOGETHER = 0.95  # of the ops; a broadcast's root, say, need not wait for the last rank

EventsOf = Callable[[int], Iterable[TraceEvent]]
"""Gives a rank's events, afresh each time."""

_Stream = tuple[str, int | None]  # a library, and one of its streams


class _Kernels:
    """A sequence of kernels that may be a group's, with the ranks that have the same so far."""

    def __init__(self) -> None:
        self._ranks = 0

    def add(self, side: "array.array[int]") -> None:
        """Takes a signature, a start and an end for each of one rank's kernels."""
        signatures, starts_ns, ends_ns = np.array(side).reshape(-1, 3).T
        if not self._ranks:
            self._signatures, self._ends_ns = signatures, ends_ns
            self._last_starts_ns, self._first_ends_ns = starts_ns, ends_ns
        if np.array_equal(signatures, self._signatures):
            offset_ns = np.median(ends_ns - self._ends_ns).astype(np.int64)
            self._last_starts_ns = np.maximum(self._last_starts_ns, starts_ns - offset_ns)
            self._first_ends_ns = np.minimum(self._first_ends_ns, ends_ns - offset_ns)
            self._ranks += 1

    def is_group_of(self, ranks: int) -> bool:
        together = self._last_starts_ns <= self._first_ends_ns + _SLACK_NS
        return self._ranks == ranks and bool(together.mean() >= _LEAST_TOGETHER)


class GuessedGroups:
    """Takes the kernels of one stream for a group of all ranks, if they behave as one.

    That needs every rank to have the same ops there, and to have been in each at the same time.
    A replayed graph spreads its kernels over streams as it likes, so failing that, all of a
    library's streams are tried as one.
    """

    def __init__(self, events_of: EventsOf, ranks: Sequence[int], world_size: int) -> None:
        self._world_size = world_size
        self._shared: set[Period | None] = set()
        # A stream's id differs by rank, so it is known by its place among its library's.
        self._places: dict[int, dict[str, dict[int | None, int]]] = {}
        self._groups: set[_Stream] = set()  # by that place, or None for all streams as one
        if len(ranks) < max(world_size, 2) or not any(map(_is_nameless, events_of(ranks[0]))):
            return
        self._shared = {event.period for event in events_of(ranks[0])} - {None}
        for rank in ranks[1:]:
            self._shared &= {event.period for event in events_of(rank)}
        sequences: dict[_Stream, _Kernels] = defaultdict(_Kernels)
        misfits: set[_Stream] = set()
        for rank in ranks:
            sides: dict[_Stream, array.array[int]] = defaultdict(lambda: array.array("q"))
            self._places[rank] = defaultdict(dict)
            for event in filter(self._is_candidate, events_of(rank)):
                places = self._places[rank][event.backend]
                signature = hash((event.op, event.op != "all_to_all" and event.size_bytes))
                for place in (places.setdefault(event.stream, len(places)), None):
                    side = sides[event.backend, place]
                    side.extend((signature, event.start_ns or 0, event.end_ns or 0))
                    if event.group_size not in (None, world_size):
                        misfits.add((event.backend, place))
            for stream, side in sides.items():
                sequences[stream].add(side)
        groups = {key for key, each in sequences.items() if each.is_group_of(world_size)} - misfits
        incomplete = {backend for backend, place in sequences.keys() - groups if place is not None}
        self._groups = {key for key in groups if key[1] is not None or key[0] in incomplete}

    def _is_candidate(self, event: TraceEvent) -> bool:
        return event.period in self._shared and _is_nameless(event)

    def apply(self, rank: int, events: Iterable[TraceEvent]) -> Iterator[TraceEvent]:
        for event in events:
            if self._is_candidate(event):
                as_one = (event.backend, None) in self._groups
                place = 0 if as_one else self._places[rank][event.backend][event.stream]
                if as_one or (event.backend, place) in self._groups:
                    event.group_id, event.group = f"{WORLD} {event.backend} {place}", WORLD
                    event.group_size = self._world_size
                    event.measure()
            yield event


def _is_nameless(event: TraceEvent) -> bool:
    return event.group_id is None and event.timing == "kernel" and not event.is_message


@dataclass
class _Count:
    """One rank's ops of one sequence, in one period."""

    ops: int = 0
    kinds: int = 0  # a hash of their kinds in order, if those must agree too


_Place = tuple[Period, object]  # with what tells the sequence


class CountedOps:
    """Counts the ops without a number within each period.

    That can only be trusted where all ranks have as many ops there, and without steps the same.
    """

    def __init__(self, events_of: EventsOf, ranks: Sequence[int]) -> None:
        counts: dict[_Place, _Count] = {}  # of the first rank that has any
        disputed = set()
        for rank in ranks:
            own: dict[_Place, _Count] = defaultdict(_Count)
            for event in events_of(rank):
                if place := _place_of(event):
                    count, (_, is_step) = own[place], place[0]
                    count.ops += 1
                    if not (is_step or event.is_message):
                        count.kinds = hash((count.kinds, event.op))
            disputed |= {
                key for key, count in own.items() if counts.setdefault(key, count) != count
            }
        self._before: dict[_Place, int] = {}  # how many ops of the sequence came before the period
        totals: Counter[object] = Counter()
        for place in sorted(counts, key=lambda place: place[0][0]):
            if place not in disputed:
                self._before[place] = totals[place[1]]
            totals[place[1]] += counts[place].ops

    def apply(self, events: Iterable[TraceEvent], seen: Counter[object]) -> Iterator[TraceEvent]:
        """`seen` begins empty, and carries the count from one of a rank's traces to the next."""
        for event in events:
            if (place := _place_of(event)) and place in self._before:
                seen[place] += 1
                event.seq = self._before[place] + seen[place]
            yield event


def _place_of(event: TraceEvent) -> _Place | None:
    if event.origin != "trace" or event.seq is not None or event.group_id is None:
        return None
    ends = {"send": (event.rank, event.peer), "recv": (event.peer, event.rank)}.get(event.op)
    return event.period and (event.period, (event.group_id, ends, event.tag))
