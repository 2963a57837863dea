"""The chain of work and transfers that decided how long a step took."""

import bisect
from typing import NamedTuple

import polars as pl


class Stretch(NamedTuple):
    rank: int
    from_s: float
    to_s: float
    is_transfer: bool


def critical_path(events: pl.DataFrame) -> list[Stretch] | None:
    """Takes a step's rows of an `event_table`. None unless all that it passes through is known.

    It goes back from the rank that was last to go on. A rank worked since it last stopped being
    blocked. Before that it was in a transfer, which began when the op's last rank came.
    """
    held = events.filter(pl.col("held_to") > pl.col("held_from")).sort("held_to")
    if held.is_empty() or (events["status"] != "ok").any():
        return None
    came = {index: rest for index, *rest in events.select("index", "process", "begin").rows()}
    waits = held.select("held_from", "held_to", "late", "match").rows()
    by_rank: dict[int, list[int]] = {}
    for row, rank in enumerate(held["process"]):
        by_rank.setdefault(rank, []).append(row)
    start_s = float(events["step_from"].min())  # type: ignore[arg-type]

    rank, now_s, path = held["process"][-1], held["held_to"][-1], []
    while now_s > start_s:
        rows = by_rank.get(rank, [])
        earlier = bisect.bisect(rows, now_s, key=lambda row: waits[row][1])
        if not earlier:
            own_s = events.filter(process=rank)["step_from"][0]
            path.append(Stretch(rank, min(own_s, now_s), now_s, False))
            break
        from_s, to_s, late, match = waits[rows[earlier - 1]]
        if match is None:
            return None
        other, came_s = came.get(late, (rank, from_s))
        follows = other != rank and from_s < came_s < to_s
        began_s = came_s if follows else from_s
        path += [Stretch(rank, to_s, now_s, False), Stretch(rank, began_s, to_s, True)]
        rank, now_s = other if follows else rank, began_s
    return [stretch for stretch in path[::-1] if stretch.to_s > stretch.from_s]
