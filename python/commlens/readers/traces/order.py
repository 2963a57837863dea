"""Matches ops across ranks by their order, where the traces name no group or give no number."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from commlens.readers.common import EventBuilder
from commlens.tables.groups import WORLD

_SLACK_NS = 1_000_000  # by which two traces' clocks may drift apart
_LEAST_TOGETHER = 0.95  # of the ops; a broadcast's root, say, need not wait for the last rank

Period = tuple[int, bool]
"""Within which ops are counted: a step and True, or without steps a profiler cycle and False."""

Placed = Mapping[int, Sequence[tuple[Period, EventBuilder]]]
"""By rank, the ops that lie in a period."""


def guess_groups(placed: Placed, world_size: int) -> None:
    """Takes the kernels of one stream for a group of all ranks, if they behave as one.

    That needs every rank to have the same ops there, and to have been in each at the same time.
    A replayed graph spreads its kernels over streams as it likes, so failing that, all of a
    library's streams are tried as one.
    """
    if len(placed) < max(world_size, 2):
        return
    shared = set.intersection(*({period for period, _ in own} for own in placed.values()))
    nameless = {
        rank: [
            event
            for period, event in own
            if period in shared
            and event.group_id is None
            and event.timing == "kernel"
            and not event.is_message
        ]
        for rank, own in placed.items()
    }
    by_stream = _alike_sequences(nameless, world_size, by_stream=True)
    counts = Counter(event.backend for own in nameless.values() for event in own)
    for (backend, _), events in by_stream.items():
        counts[backend] -= len(events)
    rest = {rank: [e for e in own if counts[e.backend]] for rank, own in nameless.items()}
    as_one = _alike_sequences(rest, world_size, by_stream=False)
    for (backend, index), events in (*by_stream.items(), *as_one.items()):
        for event in events:
            event.group_id, event.group = f"{WORLD} {backend} {index}", WORLD
            event.group_size = world_size
            event.measure()


def _alike_sequences(
    events: Mapping[int, Sequence[EventBuilder]], world_size: int, *, by_stream: bool
) -> dict[tuple[str, int], list[EventBuilder]]:
    """Returns all ranks' events, by library and stream, where those behave as one group."""
    sequences: dict[tuple[str, int], dict[int, list[EventBuilder]]] = defaultdict(dict)
    for rank, own in events.items():
        streams: dict[str, dict[int | None, int]] = defaultdict(dict)  # their ids differ by rank
        for event in own:
            seen = streams[event.backend]
            sequence_key = event.backend, seen.setdefault(event.stream, len(seen)) * by_stream
            sequences[sequence_key].setdefault(rank, []).append(event)
    return {
        sequence_key: [event for side in sides for event in side]
        for sequence_key, by_rank in sequences.items()
        if len(sides := list(by_rank.values())) == world_size
        and _are_alike(sides)
        and _ran_together(sides)
    }


def _are_alike(sides: Sequence[Sequence[EventBuilder]]) -> bool:
    def signature(event: EventBuilder) -> object:
        return event.op, event.op != "all_to_all" and event.size_bytes

    sizes = {event.group_size for side in sides for event in side}
    return sizes <= {None, len(sides)} and len({tuple(map(signature, side)) for side in sides}) == 1


def _ran_together(sides: Sequence[Sequence[EventBuilder]]) -> bool:
    times_ns = np.array(
        [[(each.start_ns, each.end_ns) for each in side] for side in sides], np.int64
    )
    offsets_ns = np.median(times_ns[:, :, 1] - times_ns[0, :, 1], axis=1).astype(np.int64)
    times_ns -= offsets_ns[:, None, None]
    together = times_ns[:, :, 0].max(axis=0) <= times_ns[:, :, 1].min(axis=0) + _SLACK_NS
    return bool(together.mean() >= _LEAST_TOGETHER)


def number_ops(placed: Placed) -> None:
    """Counts the ops without a number within each period.

    That can only be trusted where all ranks have as many ops there, and without steps the same.
    """
    periods: dict[tuple[Period, object], dict[int, list[EventBuilder]]] = defaultdict(dict)
    for rank, own in placed.items():
        for period, event in own:
            if event.origin == "trace" and event.seq is None and event.group_id is not None:
                ends = {"send": (rank, event.peer), "recv": (event.peer, rank)}.get(event.op)
                sequence_key: object = (event.group_id, ends, event.tag)
                periods[period, sequence_key].setdefault(rank, []).append(event)
    counts: Counter[object] = Counter()
    for ((_, is_step), sequence_key), by_rank in sorted(
        periods.items(), key=lambda item: item[0][0][0]
    ):
        sides = list(by_rank.values())
        alike = len({len(events) for events in sides}) == 1
        if alike and not is_step and not sides[0][0].is_message:
            alike = len({tuple(event.op for event in events) for events in sides}) == 1
        for events in sides if alike else ():
            for seq, event in enumerate(events, start=counts[sequence_key] + 1):
                event.seq = seq
        counts[sequence_key] += len(sides[0])
