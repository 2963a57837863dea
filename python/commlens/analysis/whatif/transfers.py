"""Finds what a step loses to transfers though nobody is late: repeated, small and exposed ones."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlens.analysis.arrays import Flags, Groups, Integers, hashed
from commlens.analysis.ops.calls import CallArrays
from commlens.analysis.whatif.graph import Graph
from commlens.analysis.whatif.replay import Change
from commlens.analysis.whatif.step_stats import WorkTable
from commlens.analysis.whatif.suspects import Suspect

# Every job waits for some transfer, but none needs to repeat one.
_REPEAT_GAIN, _GAIN = 0.02, 0.15
_LEAST_GAIN_S = 0.002
_SMALL_BYTES, _MANY = 2**16, 10
_LAUNCH_S = 0.0002  # what a loop in Python may spend between two ops
_MAX_KINDS = 2


class Waste(NamedTuple):
    mend: Literal["drop", "fuse", "hide", "speed_up"]
    ops: float  # per rank and step: how often the ops are repeated, or how many there are
    exposed_s: float = 0  # likewise
    buckets: bool = False  # they are DDP's buckets, which it already launches early


class Transfers:
    """Each op is mended in one way at most."""

    def __init__(self, graph: Graph, table: WorkTable, calls: CallArrays) -> None:
        self._graph, self._calls, self._rows = graph, calls, np.arange(len(table.steps))
        self._call, self._launches = self._column("call"), self._column("launches")
        self._cells = Groups.of(self._column("process_index"), self._column("step"))
        self._operations = Groups.of(np.arange(len(graph)) + self._column("operation"))
        self._step_s = max(float(np.median(table.step_s)), 1e-9)
        self._mended = np.zeros(len(graph), np.bool_)

    def _column(self, name: str) -> NDArray[Any]:
        return self._graph[name].to_numpy()

    def suspects(self) -> Iterator[Suspect]:
        yield from self._repeats()
        yield from self._small_ops()
        yield from self._exposed()

    def _on_all_ranks(self, rows: Integers) -> Flags:
        flags = np.zeros(len(self._graph), np.bool_)
        flags[rows] = True
        return np.asarray(self._operations.min(flags)[self._operations.ids])

    def _suspect(self, rows: Flags, change: Change, least: float, waste: Waste) -> Suspect:
        self._mended |= rows
        least = max(least, _LEAST_GAIN_S / self._step_s)
        found = np.flatnonzero(rows)
        lines = Groups.of(self._calls.line[self._call[found]])
        action = found[lines.firsts[lines.sum(self._column("transfer_s")[found]).argmax()]]
        return Suspect("communication", change, least, self._rows, int(action), detail=waste)

    def _repeats(self) -> Iterator[Suspect]:
        """DDP's buckets, reduced and waited for in each microbatch."""
        is_bucket = (self._calls.reduces & ~self._calls.traced)[self._call] & self._column("bucket")
        rows = np.flatnonzero(is_bucket & self._launches)
        waits = is_bucket & self._column("waits")
        forward = self._column("forward")
        burst = np.where(forward >= 0, forward, np.cumsum(waits) - waits)
        bursts = Groups.of(self._cells.ids[rows], burst[rows])
        signature = bursts.sum(hashed(self._call[rows])).astype(np.int64)
        same = Groups.of(self._cells.ids[rows[bursts.firsts]], signature)
        repeated = np.arange(bursts.count) != same.max(np.arange(bursts.count))[same.ids]
        dropped = self._on_all_ranks(rows[repeated[bursts.ids]])
        if dropped.any() and 2 * (same.sizes > 1).sum() > self._cells.count:
            times = float(np.median(same.sizes[same.sizes > 1]))
            yield self._suspect(dropped, _without(dropped), _REPEAT_GAIN, Waste("drop", times))

    def _small_ops(self) -> Iterator[Suspect]:
        """Those that follow each other with next to no work between, and so could be one."""
        rows = np.flatnonzero(self._launches)
        call, size = self._call[rows], self._column("bytes")[rows]
        small = (size >= 0) & (size <= _SMALL_BYTES) & ~self._mended[rows]
        small &= ~self._column("bucket")[rows] | self._calls.traced[call]
        between_s = np.diff(np.cumsum(self._column("work_s"))[rows])
        joins = small[:-1] & small[1:] & (np.diff(self._calls.sequence_key[call]) == 0)
        joins &= (np.diff(self._calls.op[call]) == 0) & (np.diff(self._cells.ids[rows]) == 0)
        if not joins.any():
            return
        # By the usual gap, or a rank's hiccup would split a run of them.
        pairs = Groups.of(self._calls.line[call[:-1][joins]], self._calls.line[call[1:][joins]])
        transfer_s = np.maximum(self._column("transfer_s")[rows[:-1]], _LAUNCH_S)
        close = 4 * pairs.sum((between_s <= transfer_s)[joins]) >= 3 * pairs.sizes
        dropped = self._on_all_ranks(rows[:-1][joins][close[pairs.ids]])
        if (count := dropped.sum() / self._cells.count + 1) >= _MANY:
            # The work of launching the next one goes with each.
            saved_s = np.roll(dropped, 1) * np.minimum(self._column("work_s"), _LAUNCH_S)
            change = _without(dropped) + Change(work_s=-saved_s)
            yield self._suspect(dropped, change, _GAIN, Waste("fuse", float(count)))

    def _exposed(self) -> Iterator[Suspect]:
        """Large ops that are waited for. The work up to the next launch could hide them."""
        waits = np.flatnonzero(self._column("exposed_s") > 0)
        launch = waits + self._column("launch")[waits]
        size = self._column("bytes")[launch]
        large = ((size < 0) | (size > _SMALL_BYTES)) & ~self._mended[launch]
        waits, launch = waits[large], launch[large]
        exposed_s = self._column("exposed_s")[waits]

        process_index, worked_s = self._column("process_index"), np.cumsum(self._column("work_s"))
        launches = np.flatnonzero(self._launches)
        following = np.append(launches, len(process_index) - 1)[
            launches.searchsorted(waits, "right")
        ]
        follows_s = np.where(
            process_index[following] == process_index[waits],
            worked_s[following] - worked_s[waits],
            0,
        )
        hidden_s = np.minimum(exposed_s, follows_s)

        kinds = Groups.of(self._calls.like[self._call[launch]])
        totals_s = kinds.sum(exposed_s) / self._cells.count
        for kind in np.argsort(-totals_s, kind="stable")[:_MAX_KINDS]:
            if totals_s[kind] < _GAIN / 2 * self._step_s:
                break
            own = kinds.ids == kind
            # Where little work follows, only a faster transfer can help.
            hides = 3 * hidden_s[own].sum() >= exposed_s[own].sum()
            added_s = -Groups(launch[own], len(process_index)).sum(
                (hidden_s if hides else exposed_s)[own]
            )
            waste = Waste(
                "hide" if hides else "speed_up",
                own.sum() / self._cells.count,
                totals_s[kind],
                bool(self._column("bucket")[launch[own]].all()),
            )
            rows = np.isin(np.arange(len(process_index)), launch[own])
            yield self._suspect(rows, Change(transfer_s=added_s), _GAIN, waste)


def _without(ops: Flags) -> Change:
    return Change(transfer_s=np.where(ops, -np.inf, 0))
