"""Picks the few events of a window by which a diagnosis can tell whether anything went wrong."""

from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Groups, Integers
from commlens.analysis.diagnosis.mismatches import balances_of, call_signs
from commlens.analysis.timeline.building import Timeline
from commlens.tables.job import Tables
from commlens.tables.store import frame_of_launches

_SUSPECTS = 20  # operations in a window, each unlike the others


class Signs(NamedTuple):
    """By call."""

    sign: Integers  # equal on all ranks of a sound operation
    balance: Integers  # of an all-to-all, on whose ranks they add up to 0


def signs_of(tables: Tables, parts: pl.DataFrame) -> Signs:
    balances = balances_of(parts)
    balance = np.zeros(len(tables.calls), np.int64)
    balance[balances["call"].to_numpy()] = balances["balance"].to_numpy()
    return Signs(call_signs(tables).to_numpy().view(np.int64), balance)


def digest_of(timeline: Timeline, signs: Signs) -> pl.DataFrame:
    """The last event of each call; and, `pinned`, those that are suspect."""
    events, own = timeline.events, np.flatnonzero(timeline.own)
    lasts = Groups.of(events.use.ids[own]).max(own)

    unfinished = own[~events.ok[own]]
    unfinished = unfinished[Groups.of(events.use.ids[unfinished], events.status[unfinished]).firsts]
    # What counts as a long wait depends on the longest that ended well.
    blocked_s = timeline.times.end - timeline.times.blocked_start
    usual = own[(events.ok & (events.columns["seq"].values > 1) & (blocked_s >= 0))[own]]
    longest = usual[Groups.of(events.slot[usual]).argmax(blocked_s[usual])]

    pinned = np.concatenate([unfinished, longest, _suspects(timeline, signs)])
    picked = np.zeros(len(events), np.int8)
    picked[lasts], picked[pinned] = 1, 2
    rows = np.flatnonzero(picked)
    return frame_of_launches(events.launches.take(rows)).with_columns(pinned=picked[rows] == 2)


def thinned(digests: pl.DataFrame) -> pl.DataFrame:
    """Takes those of consecutive windows."""
    last = pl.col("number") == pl.col("number").max().over("process", "call", "source")
    digests = digests.with_columns(pl.col("pinned").any().over("process", "number"))
    return digests.filter(pl.col("pinned") | last).unique(
        ["process", "number"], maintain_order=True
    )


def _suspects(timeline: Timeline, signs: Signs) -> Integers:
    events, operations = timeline.events, timeline.matches.operations
    sign = signs.sign[events.call]
    differing = operations.sum(sign != sign[operations.firsts][operations.ids]) > 0
    if signs.balance.any():
        whole = operations.sizes == events.calls.parties[events.call[operations.firsts]]
        differing |= whole & (operations.sum(signs.balance[events.call]) != 0)
    if not len(suspects := np.flatnonzero(differing)):
        return suspects
    kinds = Groups.of(operations.min(sign)[suspects], operations.max(sign)[suspects])
    return np.flatnonzero(np.isin(operations.ids, suspects[np.sort(kinds.firsts)[:_SUSPECTS]]))
