"""Boils a long run down to the few events that a diagnosis needs, one window at a time.

Those are the newest events, the last of each call, those that didn't end well or were abandoned,
and the ones around any operation on which ranks differ.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Groups, Integers, Runs
from commlens.analysis.hangs.job import keys_of_calls
from commlens.analysis.hangs.mismatches import balances_of, call_signs
from commlens.analysis.ops.calls import RunArrays
from commlens.analysis.ops.events import Events
from commlens.analysis.ops.matching import Matches, match_events
from commlens.analysis.ops.sequence_keys import with_source
from commlens.analysis.timeline.open_waits import is_usual_wait
from commlens.tables.job import Tables
from commlens.tables.store import NO_BOUND, Excerpt, frame_of_launches
from commlens.workers import Workers

# These bound a diagnosis to a few hundred megabytes, however long the run is.
WHOLE_EVENTS = 400_000  # a run with no more is diagnosed as it is
_SLICE_EVENTS = 100_000  # that are read at a time
_NEWEST_EVENTS = 150_000  # that are kept of the run's end, where its hang is
_CONTEXT_EVENTS = 100_000  # that are kept around the ops on which ranks differ
_UNSORTED_ROWS = 50_000  # that may pile up before they are thinned
_LEAST_OF_RANK = 48  # newest events, so that even a huge job keeps a few steps of its routine
_MOST_CONTEXT_OPS = 400  # before a differing op: several times the longest shift that is searched
# A diagnosis gives at most 100 findings, and only a group's first few differences mean anything.
_SUSPECTS, _SUSPECTS_OF_SEQUENCE = 100, 8
_OPERATION = ["sequence_key", "seq"]
_RANGES = [(f"low_{name}", f"high_{name}") for name in ("sign", "key")]


class CallSignatures(NamedTuple):
    """By call, the numbers that tell whether the ranks of an op agree."""

    sign: Integers  # equal on all ranks of a sound operation
    key: Integers  # equal where it is made from the same place
    kind: Integers  # equal where both of those are
    balance: Integers  # of an all-to-all, on whose ranks they add up to 0
    members: Integers  # of its operations, as far as they have a record


class Digest(NamedTuple):
    """The events and ops of one window that a diagnosis may need."""

    events: pl.DataFrame  # the last of each call; and, `pinned`, others that are telling
    operations: pl.DataFrame  # on which its ranks differ, or whose other ranks are elsewhere


def signs_of(tables: Tables, parts: pl.DataFrame, arrays: RunArrays) -> CallSignatures:
    balances, calls = balances_of(parts), arrays.calls
    balance = np.zeros(len(tables.calls), np.int64)
    balance[balances["call"].to_numpy()] = balances["balance"].to_numpy()
    sequence_keys = pl.DataFrame({"sequence_key": calls.sequence_key, "rank": calls.rank})
    seen = (
        sequence_keys.select(pl.col("rank").n_unique().over("sequence_key")).to_series().to_numpy()
    )
    has_peer = (calls.peer < 0) | np.isin(calls.peer, arrays.ranks)
    sign = call_signs(tables).to_numpy().view(np.int64)
    key = keys_of_calls(tables)["key"].to_numpy() * ~calls.is_message
    return CallSignatures(
        sign,
        key,
        Groups.of(sign, key).ids,
        balance,
        np.where(calls.is_message, 1 + has_peer, seen),
    )


def digest_of(events: Events, matches: Matches, is_own: Flags, signs: CallSignatures) -> Digest:
    own, columns = np.flatnonzero(is_own), events.columns
    lasts = np.full(events.use.count, -1)
    np.maximum.at(lasts, events.use.ids.take(own), own)
    lasts = lasts[lasts >= 0]
    unfinished = np.flatnonzero(is_own & (~events.ok | (columns["abandoned"].values == 1)))
    unfinished = unfinished[Groups.of(events.use.ids[unfinished], events.status[unfinished]).firsts]
    # What counts as a long wait depends on the longest that ended well.
    end, blocked = columns["end_ns"], columns["blocked_start_ns"]
    usual = np.flatnonzero(is_own & is_usual_wait(events))
    blocked_ns = (end.values - blocked.values).take(usual).astype(np.float64)
    longest = usual[Runs.of(events.process_index.take(usual)).argmax(blocked_ns)]

    picked = np.zeros(len(events), np.int8)
    picked[lasts], picked[unfinished], picked[longest] = 1, 2, 2
    rows = np.flatnonzero(picked)
    frame = frame_of_launches(events.launches.take(rows)).with_columns(pinned=picked[rows] == 2)
    return Digest(frame, _open_operations(events, matches, is_own & matches.numbered, signs))


def _sequence_keys_of(events: Events, rows: Integers) -> Integers:
    call = events.call[rows]
    sequence_key, source = events.calls.sequence_key[call], events.columns["source"].take(rows)
    return np.where(
        source.valid & (events.calls.peer[call] < 0),
        with_source(sequence_key, source.values),
        sequence_key,
    )


def _open_operations(
    events: Events, matches: Matches, counted: Flags, signs: CallSignatures
) -> pl.DataFrame:
    operations, call = matches.operations, events.call
    first = call[operations.firsts]
    is_open = operations.sum(counted) != signs.members[first]
    is_open |= operations.sum(signs.kind.take(call) != signs.kind[first].take(operations.ids)) > 0
    if signs.balance.any():
        is_open |= operations.sum(signs.balance[call]) != 0
    rows = np.flatnonzero(counted & is_open[operations.ids])
    call = call[rows]
    each = {
        "sequence_key": _sequence_keys_of(events, rows),
        "seq": events.columns["seq"].values[rows],
        "count": np.ones(len(rows), np.int64),
        "members": signs.members[call],
        "parties": events.calls.parties[call],
        "balance": signs.balance[call],
        **dict.fromkeys(_RANGES[0], signs.sign[call]),
        **dict.fromkeys(_RANGES[1], signs.key[call]),
    }
    return _summed(pl.DataFrame(each))


def _summed(operations: pl.DataFrame) -> pl.DataFrame:
    return operations.group_by(_OPERATION).agg(
        pl.col("count").sum(),
        pl.col("members", "parties").max(),
        pl.col("balance").sum(),
        *(each for low, high in _RANGES for each in (pl.min(low), pl.max(high))),
    )


class Digests:
    """Adds up the digests of a run's windows, in their order."""

    def __init__(self, tables: Tables, arrays: RunArrays, workers: Workers) -> None:
        self._tables, self._arrays, self._workers = tables, arrays, workers
        self._events: list[pl.DataFrame] = []
        self._open: list[pl.DataFrame] = []
        self._suspects: list[pl.DataFrame] = []

    def add(self, digest: Digest) -> None:
        self._events.append(digest.events)
        self._open.append(digest.operations)
        # Only once they have doubled, so that a long run takes no more than linear time.
        if sum(map(len, self._events)) > 2 * len(self._events[0]) + _UNSORTED_ROWS:
            self._events = [self._thinned()]
        if sum(map(len, self._open)) > 2 * len(self._open[0]) + _UNSORTED_ROWS:
            self._settle(final=False)

    def excerpt(self, *, with_newest: bool) -> Tables:
        """Without the newest events it shows whether something is wrong, but not always what."""
        frames = [self._thinned().drop("pinned"), *self._around_suspects]
        if with_newest:
            indices = self._tables.store.index
            lasts = np.array([each.numbers[-1:].sum() for each in indices])
            lows = (lasts - max(_NEWEST_EVENTS // len(indices), _LEAST_OF_RANK)).clip(0)
            frames.append(
                frame_of_launches(self._tables.store.excerpt(lows, lows * 0 + NO_BOUND)())
            )
        launches = pl.concat(frames).unique(["process", "number"]).sort("process", "number")
        return self._tables.with_events(launches, left_out=self._tables.event_count - len(launches))

    def _thinned(self) -> pl.DataFrame:
        events = pl.concat(self._events)
        keys = events.select("call", "process", pl.col("source").fill_null(-1))
        uses, number = Groups.of(*(key.to_numpy() for key in keys)), events["number"].to_numpy()
        return events.filter(pl.col("pinned") | pl.Series(number == uses.max(number)[uses.ids]))

    def _settle(self, *, final: bool) -> None:
        """Of the operations whose ranks have all been seen, it keeps the first of each kind."""
        operations = _summed(pl.concat(self._open))
        is_whole = pl.col("count") >= pl.col("members")
        unbalanced = (pl.col("balance") != 0) & (pl.col("count") == pl.col("parties"))
        misfits = (pl.col("low_sign") != pl.col("high_sign")) | unbalanced
        differs = misfits | (pl.col("low_key") != pl.col("high_key"))
        self._open = [operations.filter(~is_whole)]
        found = [operations.filter(differs & (is_whole | final)).with_columns(misfits=misfits)]
        if final:
            # The first of a sequence's last ops that some rank never launched.
            run = pl.col("seq") - pl.int_range(pl.len())
            unanswered = self._open[0].sort("seq").filter((run == run.max()).over("sequence_key"))
            found.append(
                unanswered.unique("sequence_key", keep="first").with_columns(misfits=False)
            )
        kind = ["sequence_key", "misfits", *_RANGES[0], *_RANGES[1]]
        suspects = pl.concat([*self._suspects, *found]).sort("seq", "sequence_key")
        suspects = suspects.unique(kind, keep="first", maintain_order=True)
        place = pl.int_range(pl.len())
        suspects = suspects.filter(place.over("sequence_key", "misfits") < _SUSPECTS_OF_SEQUENCE)
        self._suspects = [suspects.filter(place.over("misfits") < _SUSPECTS)]

    @functools.cached_property
    def _around_suspects(self) -> list[pl.DataFrame]:
        """An op that was left out shows only in those before it, so the run is read again."""
        self._settle(final=True)
        if (suspects := self._suspects[0]).is_empty():
            return []
        reach = int(
            np.clip(_CONTEXT_EVENTS // int(suspects["members"].sum()), 2, _MOST_CONTEXT_OPS)
        )
        shared = self._arrays, suspects.select(_OPERATION).rows(), reach
        return list(self._workers.map(_near_suspects, shared, _slices(self._tables)))


def _near_suspects(
    shared: tuple[RunArrays, list[tuple[int, int]], int], excerpt: Excerpt
) -> pl.DataFrame:
    arrays, suspects, reach = shared
    events = Events(excerpt(), arrays)
    sequence_keys = _sequence_keys_of(events, np.arange(len(events)))
    rows = np.flatnonzero(np.isin(sequence_keys, [sequence_key for sequence_key, _ in suspects]))
    sequence_keys, seqs, near = (
        sequence_keys[rows],
        events.columns["seq"].values[rows],
        np.zeros(len(rows), np.bool_),
    )
    for sequence_key, seq in suspects:
        near |= (
            (sequence_keys == sequence_key) & (seqs >= seq - reach) & (seqs <= seq + reach // 4 + 1)
        )
    return frame_of_launches(events.launches.take(rows[near]))


def _slices(tables: Tables) -> Iterator[Excerpt]:
    """Each has the same share of every process's events, so most ops are whole in one of them."""
    indices = tables.store.index
    size = max(_SLICE_EVENTS, _LEAST_OF_RANK * len(indices))
    count = -(-tables.event_count // size)
    firsts = np.array([each.numbers[:1].sum() for each in indices])
    spans = np.array([each.numbers[-1:].sum() for each in indices]) - firsts
    for index in range(count):
        lows, highs = (firsts + spans * each // count for each in (index, index + 1))
        yield tables.store.excerpt(lows, highs if index < count - 1 else highs * 0 + NO_BOUND)


def _digest_slice(shared: tuple[RunArrays, CallSignatures], excerpt: Excerpt) -> Digest:
    events = Events(excerpt(), shared[0])
    return digest_of(events, match_events(events), np.ones(len(events), np.bool_), shared[1])


def for_diagnosis(
    tables: Tables, arrays: RunArrays, parts: pl.DataFrame, workers: Workers
) -> Tables:
    """The tables themselves if they are small, and otherwise all that a diagnosis needs of them."""
    if tables.event_count <= WHOLE_EVENTS:
        return tables
    digests, shared = Digests(tables, arrays, workers), (arrays, signs_of(tables, parts, arrays))
    for digest in workers.map(_digest_slice, shared, _slices(tables)):
        digests.add(digest)
    return digests.excerpt(with_newest=True)
