"""Matches ops across ranks by their order, where the traces name no group or give no number."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from commlens.readers.common import EventBuilder
from commlens.tables.groups import WORLD

_SLACK_NS = 1_000_000  # by which two traces' clocks may drift apart
_LEAST_TOGETHER = 0.95  # of the ops; a broadcast's root, say, need not wait for the last rank

Stretch = tuple[int, bool]
"""A step and True, or in a trace without steps a cycle and False."""

Placed = Mapping[int, Sequence[tuple[Stretch, EventBuilder]]]
"""By rank, the ops that lie in a stretch."""


def guess_groups(placed: Placed, world_size: int) -> None:
    """Takes the kernels of one stream for a group of all ranks, if they behave as one.

    That needs every rank to have the same ops there, and to have been in each at the same time.
    """
    if len(placed) < max(world_size, 2):
        return
    lanes: dict[tuple[str, int], dict[int, list[EventBuilder]]] = defaultdict(dict)
    for rank, own in placed.items():
        streams: dict[str, dict[int | None, int]] = defaultdict(dict)  # their ids differ by rank
        for _, draft in own:
            if draft.group_id is None and draft.timing == "kernel" and not draft.is_message:
                seen = streams[draft.backend]
                lane = draft.backend, seen.setdefault(draft.stream, len(seen))
                lanes[lane].setdefault(rank, []).append(draft)
    for (backend, index), by_rank in lanes.items():
        sides = list(by_rank.values())
        if len(sides) == world_size and _are_alike(sides) and _ran_together(sides):
            for draft in (draft for side in sides for draft in side):
                draft.group_id, draft.group = f"{WORLD} {backend} {index}", WORLD
                draft.group_size = world_size
                draft.measure()


def _are_alike(sides: Sequence[Sequence[EventBuilder]]) -> bool:
    def sign(draft: EventBuilder) -> object:
        return draft.op, draft.op != "all_to_all" and draft.size_bytes

    sizes = {draft.group_size for side in sides for draft in side}
    return sizes <= {None, len(sides)} and len({tuple(map(sign, side)) for side in sides}) == 1


def _ran_together(sides: Sequence[Sequence[EventBuilder]]) -> bool:
    times_ns = np.array(
        [[(each.start_ns, each.end_ns) for each in side] for side in sides], np.int64
    )
    offsets_ns = np.median(times_ns[:, :, 1] - times_ns[0, :, 1], axis=1).astype(np.int64)
    times_ns -= offsets_ns[:, None, None]
    together = times_ns[:, :, 0].max(axis=0) <= times_ns[:, :, 1].min(axis=0) + _SLACK_NS
    return bool(together.mean() >= _LEAST_TOGETHER)


def number_ops(placed: Placed) -> None:
    """Counts the ops without a number within each stretch.

    That can only be trusted where all ranks have as many ops there, and without steps the same.
    """
    stretches: dict[tuple[Stretch, object], dict[int, list[EventBuilder]]] = defaultdict(dict)
    for rank, own in placed.items():
        for stretch, draft in own:
            if draft.origin == "trace" and draft.seq is None and draft.group_id is not None:
                ends = {"send": (rank, draft.peer), "recv": (draft.peer, rank)}.get(draft.op)
                lane: object = (draft.group_id, ends, draft.tag)
                stretches[stretch, lane].setdefault(rank, []).append(draft)
    counts: Counter[object] = Counter()
    for ((_, is_step), lane), by_rank in sorted(stretches.items(), key=lambda item: item[0][0][0]):
        sides = list(by_rank.values())
        alike = len({len(drafts) for drafts in sides}) == 1
        if alike and not is_step and not sides[0][0].is_message:
            alike = len({tuple(draft.op for draft in drafts) for drafts in sides}) == 1
        for drafts in sides if alike else ():
            for seq, draft in enumerate(drafts, start=counts[lane] + 1):
                draft.seq = seq
        counts[lane] += len(sides[0])
