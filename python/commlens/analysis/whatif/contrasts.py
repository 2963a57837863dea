"""Picks the stretches of time that a slowdown is about, and like ones to set against them."""

from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Groups, Integers
from commlens.analysis.whatif.graph import NEVER_NS, Graph
from commlens.analysis.whatif.stretches import Stretches

_RANKS = 8  # of each side, whose samples are read

Spans = pl.DataFrame
"""A row per piece of work: `process_index`, `start_ns` and `work_s`, on its rank's own clock.

launch_ns: when the host launched the op that follows it, as in the graph.
slow: whether it is on the side that costs the job.
unit, place: pieces of one unit are compared together, with the other side's units at their place.
"""


class Contrast(NamedTuple):
    """By stretch."""

    slow: Flags
    like: Flags
    by_step: bool = False  # the sides have other ops, so only their whole steps compare


def spans_of(graph: Graph, stretches: Stretches, contrast: Contrast) -> Spans:
    place, unit = stretches.place, np.arange(len(stretches.place))
    if contrast.by_step:
        place, unit = place * 0, Groups.of(stretches.row, stretches.column).ids
    slow = _of_some_ranks(contrast.slow, stretches.column)
    like = _of_some_ranks(contrast.like & np.isin(place, place[slow]), stretches.column)

    of_action = stretches.of_action
    rows = np.flatnonzero((slow | like)[of_action] & (graph["work_s"].to_numpy() > 0))
    launches = np.flatnonzero(graph["launches"].to_numpy())
    following = launches[launches.searchsorted(rows).clip(max=len(launches) - 1)]
    process_index, launch_ns = graph["process_index"].to_numpy(), graph["launch_ns"].to_numpy()
    is_own = (following >= rows) & (process_index[following] == process_index[rows])
    return pl.DataFrame(
        {
            "process_index": process_index[rows],
            "start_ns": graph["free_ns"][rows],
            "work_s": graph["work_s"][rows],
            "launch_ns": np.where(is_own, launch_ns[following], NEVER_NS),
            "slow": slow[of_action[rows]],
            "unit": unit[of_action[rows]],
            "place": place[of_action[rows]],
        }
    )


def _of_some_ranks(chosen: Flags, column: Integers) -> Flags:
    columns = np.unique(column[chosen])
    return chosen & np.isin(column, columns[:: len(columns) // (_RANKS + 1) + 1])
