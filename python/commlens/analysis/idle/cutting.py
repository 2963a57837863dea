"""Takes a world's idle time out of all its clocks, so that what is left can be judged as any job.

Every rank loses the same lengths, so their clocks stay as far apart as they were.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Integers
from commlens.analysis.idle.spans import IdleTime
from commlens.record.column import Column
from commlens.record.launches import Launches
from commlens.record.samples import Samples
from commlens.tables.job import Tables
from commlens.tables.ranges import busy_within
from commlens.tables.store import NO_BOUND, Excerpt, SparseIndex, Store, frame_of_launches


class _Cuts(NamedTuple):
    """Spans on the first process's clock, and what to add to each rank's times to get that."""

    spans_ns: Integers
    ranks: Integers
    offsets_ns: Integers

    def apply(self, times_ns: Integers, rank: Integers | int) -> Integers:
        common_ns = times_ns + self.offsets_ns[self.ranks.searchsorted(rank)]
        return times_ns - busy_within(self.spans_ns, self.spans_ns[:1, 0], common_ns)

    def of_frame(self, frame: pl.DataFrame, rank: int | None = None) -> pl.DataFrame:
        ranks = frame["rank"].to_numpy() if rank is None else rank
        return frame.with_columns(
            pl.when(each.is_not_null())
            .then(pl.Series(self.apply(each.fill_null(0).to_numpy(), ranks)))
            .alias(each.name)
            for each in frame.select(pl.selectors.ends_with("_ns"))
        )


class _BusyStore:
    """Another store's events, on clocks that stand still while the world is idle."""

    def __init__(self, store: Store, cuts: _Cuts) -> None:
        self._store, self._cuts = store, cuts
        self.index: Sequence[SparseIndex] = [
            each._replace(launch_ns=cuts.apply(each.launch_ns, rank))
            for each, rank in zip(store.index, cuts.ranks.tolist(), strict=True)
        ]

    def excerpt(self, lows: Integers, highs: Integers) -> Excerpt:
        return functools.partial(_busy_launches, self._store.excerpt(lows, highs), self._cuts)

    def frame(self) -> pl.DataFrame:
        lows = np.zeros(len(self.index), np.int64)
        return frame_of_launches(self.excerpt(lows, lows + NO_BOUND)())


def _busy_launches(excerpt: Excerpt, cuts: _Cuts) -> Launches:
    columns, texts = excerpt()
    times = {
        name: Column(cuts.apply(each.values, columns["process"].values), each.valid)
        for name, each in columns.items()
        if name.endswith("_ns") and name != "hidden_ns" and each.valid.any()
    }
    return Launches(columns | times, texts)


def _busy_frame(read: Callable[[], pl.DataFrame], cuts: _Cuts, rank: int) -> pl.DataFrame:
    return cuts.of_frame(read(), rank)


def _busy_samples(read: Callable[[], Samples], cuts: _Cuts, rank: int) -> Samples:
    samples = read()
    threads = [
        dataclasses.replace(each, start_ns=cuts.apply(each.start_ns, rank))
        for each in samples.threads
    ]
    [until_ns] = cuts.apply(np.array([samples.until_ns]), rank).tolist()
    return dataclasses.replace(samples, threads=threads, until_ns=until_ns)


def without_idle(tables: Tables, idle: IdleTime) -> Tables:
    """The result is for judging steps. How long a rank has been waiting can't be told from it."""
    if not len(spans_ns := idle.spans_ns):
        return tables
    ranks = [each.rank for each in tables.processes]
    cuts = _Cuts(spans_ns, np.array(ranks), np.array(tables.clock_offsets_ns(tables.processes[0])))

    def wrapped(wrapper: Callable[..., object], readers: Sequence[object]) -> list[Any]:
        return [
            functools.partial(wrapper, read, cuts, rank)
            for read, rank in zip(readers, ranks, strict=False)
        ]

    return dataclasses.replace(
        tables,
        store=_BusyStore(tables.store, cuts),
        steps=cuts.of_frame(tables.steps),
        optimizer_steps=cuts.of_frame(tables.optimizer_steps),
        range_readers=wrapped(_busy_frame, tables.range_readers),
        phase_readers=wrapped(_busy_frame, tables.phase_readers),
        sample_readers=wrapped(_busy_samples, tables.sample_readers),
        idle_cuts=np.column_stack([cuts.apply(spans_ns[:, 0], ranks[0]), np.diff(spans_ns)]),
        idle_sites=idle.sites,
    )
