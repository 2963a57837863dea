"""Cuts a run into stretches of time that can each be analysed alone.

Every event belongs to one window. A window also reads a margin of each process's events on either
side, so that it has the peers of its own events, and the waits that led up to them.
"""

from collections.abc import Iterator

import numpy as np

from commlens.analysis.arrays import Floats, Integers, coalesce
from commlens.analysis.ops.calls import RunArrays
from commlens.analysis.ops.clocks import rough_offsets
from commlens.analysis.ops.events import Events
from commlens.analysis.ops.matching import match_events
from commlens.analysis.timeline.ops import Window
from commlens.tables.job import Tables
from commlens.tables.store import NO_BOUND, Excerpt, SparseIndex
from commlens.workers import Workers

WHOLE_EVENTS = 1_000_000  # a run with no more fits in 500 MiB, and is one window
_WINDOW_EVENTS = 320_000  # which take about 150 MiB
# In a job of many ranks, a window and its margins have so many events of each. The margins are
# analysed twice, so the window takes all that they leave, which is at least a third.
_EVENTS_PER_PROCESS = 96
# A margin must hold the peers of a window's events, which are at most a step away. Without steps it
# is a share of the window.
_MARGIN_STEPS, _MARGIN_SHARE, _LEAST_MARGIN = 1.5, 1 / 16, 12


class Windows:
    """The sequence of a run's windows, each of which has about `size` events.

    The cuts depend on the run and on that size alone, so any workers give the same result.
    """

    def __init__(
        self, tables: Tables, arrays: RunArrays, steps: float, workers: Workers, size: int | None
    ) -> None:
        self._tables, self._arrays, self._workers = tables, arrays, workers
        self._indexes = tables.store.index
        counts = np.array([index.events for index in self._indexes])
        self._origins_ns = self._first_launches_ns()
        begun = counts + np.array([process.dropped for process in tables.processes])
        reach = _MARGIN_STEPS * begun / steps if steps else np.zeros(len(counts))
        if size is None:
            own = _EVENTS_PER_PROCESS - 2 * reach.clip(_LEAST_MARGIN, _EVENTS_PER_PROCESS / 3)
            size = max(_WINDOW_EVENTS, int(own.sum()))
            size = WHOLE_EVENTS if counts.sum() <= WHOLE_EVENTS else size
        self._count = max(-(-int(counts.sum()) // size), 1)
        self.events_in_each = int(counts.sum()) // self._count  # with its margins
        if self._count == 1:
            return

        self._strides = np.array([SparseIndex.stride(count) for count in counts.tolist()])
        self._lengths = np.array([len(index.numbers) for index in self._indexes])
        self._firsts = np.cumsum(self._lengths) - self._lengths
        self._numbers = np.concatenate([*(index.numbers for index in self._indexes), [NO_BOUND]])
        share = counts / self._count
        margin = np.clip(reach, _MARGIN_SHARE * share, share)
        self._margins = (
            np.ceil(np.maximum(margin, _LEAST_MARGIN) / self._strides).astype(np.int64) + 1
        )
        self.events_in_each += 2 * int((self._margins * self._strides).sum())

        self._fits = self._fit_clocks()
        times_s = self._aligned_index_s(self._fits)
        everyone_s = np.concatenate(times_s)
        order = np.argsort(everyone_s, kind="stable")
        passed = np.cumsum(np.repeat(self._strides, self._lengths)[order])
        cuts = passed.searchsorted(np.arange(self._count) * passed[-1] / self._count)
        self._cuts_s = everyone_s[order[cuts]]
        self._cuts = np.array([each.searchsorted([*self._cuts_s, np.inf]) for each in times_s])

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Window]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Window:
        if self._count == 1:
            lows = np.zeros(len(self._indexes), np.int64)
            highs = lows + NO_BOUND
            return Window(
                self._tables.store.excerpt(lows, highs), lows, highs, self._origins_ns, True
            )
        first, last = self._cuts[:, index], self._cuts[:, index + 1]
        return Window(
            excerpt=self._excerpt(first - self._margins, last + self._margins),
            lows=self._number_at(first),
            highs=self._number_at(last),
            origins_ns=self._origins_at(index),
            is_whole=False,
        )

    def between(self, lows: Integers, highs: Integers) -> Window:
        """Any of each process's events, by their numbers, and the few that follow."""
        process_index = int((highs - lows).argmax())
        entry = self._indexes[process_index].numbers.searchsorted(lows[process_index], "right") - 1
        index = int(
            np.clip(self._cuts[process_index].searchsorted(entry, "right") - 1, 0, self._count - 1)
        )
        excerpt = self._tables.store.excerpt(lows, highs + _LEAST_MARGIN)
        return Window(excerpt, lows, highs, self._origins_at(index), is_whole=False)

    def _origins_at(self, index: int) -> Integers:
        shifts_s = _offsets_at(self._fits, self._cuts_s[index])
        return self._origins_ns + (1e9 * shifts_s).astype(np.int64)

    def _number_at(self, entry: Integers) -> Integers:
        return self._numbers[
            np.where(entry < self._lengths, self._firsts + np.maximum(entry, 0), -1)
        ]

    def _excerpt(self, first: Integers, last: Integers) -> Excerpt:
        return self._tables.store.excerpt(self._number_at(first), self._number_at(last))

    def _first_launches_ns(self) -> Integers:
        origins_ns = np.full(self._arrays.clocks.max() + 1, 2**62)
        firsts_ns = [index.launch_ns[0] if index.events else 2**62 for index in self._indexes]
        np.minimum.at(origins_ns, self._arrays.clocks, firsts_ns)
        return np.where(origins_ns == 2**62, 0, origins_ns)

    def _aligned_index_s(self, fits: "_Fits") -> list[Floats]:
        times_s = []
        for index, clock in zip(self._indexes, self._arrays.clocks.tolist(), strict=True):
            local_s = (np.maximum.accumulate(index.launch_ns) - self._origins_ns[clock]) / 1e9
            times_s.append((local_s - fits[0][clock]) / (1 + fits[1][clock]))
        return times_s

    def _fit_clocks(self) -> "_Fits":
        """Good enough to cut by: from the last ops, and from the first that all processes have."""
        still = np.zeros(len(self._origins_ns))
        if len(still) == 1:
            return still, still
        walls_ns = self._origins_ns.astype(np.float64)
        walls_ns[self._arrays.clocks] = [
            float(self._origins_ns[clock]) + process.unix_offset_ns
            for clock, process in zip(self._arrays.clocks, self._tables.processes, strict=True)
        ]
        late_s = self._probe(self._lengths - 2 * self._margins)
        guess_s = coalesce(late_s, (walls_ns[0] - walls_ns) / 1e9)

        times_s = self._aligned_index_s((guess_s, still))
        began_s = max(each[0] for each in times_s if len(each))
        ended_s = float(np.median([each[-1] for each in times_s if len(each)]))
        early_s = self._probe(np.array([each.searchsorted(began_s) for each in times_s]))
        drift = np.nan_to_num((late_s - early_s) / max(ended_s - began_s, 1)).clip(-0.01, 0.01)
        return coalesce(early_s, guess_s) - drift * began_s, drift

    def _probe(self, first: Integers) -> Floats:
        excerpt = self._excerpt(first, first + 2 * self._margins)
        [offsets_s] = self._workers.map(_rough_offsets, (self._arrays, self._origins_ns), [excerpt])
        return offsets_s


_Fits = tuple[Floats, Floats]  # by clock: the offset at time 0, and the drift


def _offsets_at(fits: _Fits, time_s: float) -> Floats:
    return fits[0] + fits[1] * time_s


def _rough_offsets(shared: tuple[RunArrays, Integers], excerpt: Excerpt) -> Floats:
    events = Events(excerpt(), shared[0])
    return rough_offsets(events, match_events(events), shared[1])
