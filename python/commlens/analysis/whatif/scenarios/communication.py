"""No rank is late, but the step waits for transfers that are repeated, small or exposed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from commlens.analysis.arrays import Flags, Groups, Integers, hashed
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.significance import EXPOSED, MIN_GAIN_S, least_gain_s
from commlens.analysis.whatif.simulator import Change
from commlens.analysis.whatif.wording import Wording
from commlens.wording import size_text, time_text

_SMALL_BYTES = 2**16  # up to which an op's time is latency, and hardly grows with its size
_MANY = 10  # small ops in a step. Every job has a few, for its loss and its metrics.
_LAUNCH_S = 0.0002  # what a loop in Python may spend between two ops
_OVERLAP = "Launch it earlier, or with async_op=True, and wait only where its result is needed."


@dataclass(frozen=True, kw_only=True)
class ExposedCommunication(Scenario):
    """Large ops that the step waits for. The fix overlaps them with compute, or shortens them."""

    kind = "communication"
    title = "Exposed communication"
    is_about_transfers = True
    is_upper_bound = True  # the record doesn't show whether the work that follows needs the result

    exposed_s: float = 0  # per rank and step
    overlap: float = 0  # the share of that which the fix hides behind compute; 0 if it shortens it
    are_buckets: bool = False  # DDP's, which it already launches as early as it can

    def healthy_gain_s(self, gain_s: float, step_s: float) -> float:
        return max(EXPOSED * step_s, MIN_GAIN_S) * (self.overlap or 1)

    def describe(self, words: Wording) -> str:
        size = f" of {size_text(words.size_bytes)}" if words.size_bytes else ""
        waits = f"the step waits {time_text(self.exposed_s)} for transfers"
        return f"{waits}, most for that{size} in {words.op}"

    def advise(self, words: Wording) -> str:
        advice = "Move fewer bytes."
        if self.are_buckets:
            advice = (
                "Accumulate more batches under no_sync(), or compress gradients with a comm hook."
            )
        elif self.overlap:
            advice = _OVERLAP
        elsewhere = " One slow host would look the same: `commlens bench --pairs` finds it."
        return advice + elsewhere * words.job_has_hosts


@dataclass(frozen=True, kw_only=True)
class RepeatedBuckets(ExposedCommunication):
    """DDP reduces its gradients in every microbatch. The fix drops all but the last time."""

    times: float

    def healthy_gain_s(self, gain_s: float, step_s: float) -> float:
        return 0  # no job needs to repeat a transfer

    def describe(self, words: Wording) -> str:
        return f"the same buckets are reduced {self.times:.0f} times per step, by {words.op}"

    def advise(self, words: Wording) -> str:
        return "Run all microbatches but the last under DDP's no_sync()."


@dataclass(frozen=True, kw_only=True)
class SmallOps(ExposedCommunication):
    """Small ops follow each other with next to no work between. The fix makes them one."""

    count: float  # per rank and step

    def describe(self, words: Wording) -> str:
        return f"{self.count:,.0f} small ops per step follow each other, most of them {words.op}"

    def advise(self, words: Wording) -> str:
        return "Put their tensors into one, and make one call."


def find(model: StepModel) -> Iterator[Scenario]:
    # With ranks absent, a transfer can't be told from a wait for one of them.
    if model.has_steps and model.has_all_ranks:
        search = _Search(model)
        yield from search.repeated_buckets()
        yield from search.small_ops()
        yield from search.exposed()


class _Search:
    """Remembers the ops that have a fix, so that none gets two."""

    def __init__(self, model: StepModel) -> None:
        self._model, self._graph, self._calls = model, model.graph, model.calls
        self._rank_steps = Groups.of(model.graph.process_index, model.graph.step)
        self._operations = Groups.of(model.graph.operation)
        self._fixed = np.zeros(len(model.graph), np.bool_)

    def _on_all_ranks(self, rows: Integers) -> Flags:
        flags = np.zeros(len(self._graph), np.bool_)
        flags[rows] = True
        return np.asarray(self._operations.min(flags)[self._operations.ids])

    def _fix(self, ops: Flags, change: Change) -> dict[str, Any]:
        """The fields that all these scenarios have."""
        self._fixed |= ops
        rows = np.flatnonzero(ops)
        lines = Groups.of(self._calls.line[self._graph.call[rows]])
        launch = rows[lines.firsts[lines.sum(self._graph.transfer_s[rows]).argmax()]]
        return {"change": change, "step_indices": self._model.every_step, "launch": int(launch)}

    def repeated_buckets(self) -> Iterator[Scenario]:
        graph, rank_step = self._graph, self._rank_steps.ids
        is_bucket = (self._calls.reduces & self._calls.waits_seen)[graph.call] & graph.bucket
        rows, waits = np.flatnonzero(is_bucket & graph.launches), is_bucket & graph.waits
        backward = np.where(graph.forward >= 0, graph.forward, np.cumsum(waits) - waits)
        passes = Groups.of(rank_step[rows], backward[rows])
        signature = passes.sum(hashed(graph.call[rows])).astype(np.int64)
        same = Groups.of(rank_step[rows[passes.firsts]], signature)
        repeated = np.arange(passes.count) != same.max(np.arange(passes.count))[same.ids]
        dropped = self._on_all_ranks(rows[repeated[passes.ids]])
        if dropped.any() and 2 * (same.sizes > 1).sum() > self._rank_steps.count:
            times = float(np.median(same.sizes[same.sizes > 1]))
            yield RepeatedBuckets(**self._fix(dropped, _without(dropped)), times=times)

    def small_ops(self) -> Iterator[Scenario]:
        graph, calls = self._graph, self._calls
        rows = np.flatnonzero(graph.launches)
        call, size = graph.call[rows], graph.bytes[rows]
        small = (size >= 0) & (size <= _SMALL_BYTES) & ~self._fixed[rows]
        small &= ~(graph.bucket[rows] & calls.waits_seen[call])
        joins = small[:-1] & small[1:] & (np.diff(calls.sequence_key[call]) == 0)
        joins &= (np.diff(calls.op[call]) == 0) & (np.diff(self._rank_steps.ids[rows]) == 0)
        if not joins.any():
            return
        # Three gaps in four between two lines decide, or one rank's hiccup would split a run.
        pairs = Groups.of(calls.line[call[:-1][joins]], calls.line[call[1:][joins]])
        between_s = np.diff(np.cumsum(graph.work_s)[rows])
        is_short = between_s <= np.maximum(graph.transfer_s[rows[:-1]], _LAUNCH_S)
        close = 4 * pairs.sum(is_short[joins]) >= 3 * pairs.sizes
        dropped = self._on_all_ranks(rows[:-1][joins][close[pairs.ids]])
        if (count := dropped.sum() / self._rank_steps.count + 1) >= _MANY:
            # The work of launching the next one goes with each.
            saved_s = np.minimum(graph.work_s, _LAUNCH_S) * np.roll(dropped, 1)
            change = _without(dropped) + Change(work_s=-saved_s)
            yield SmallOps(**self._fix(dropped, change), count=float(count))

    def exposed(self) -> Iterator[Scenario]:
        graph = self._graph
        waits = np.flatnonzero(graph.exposed_s > 0)
        size = graph.bytes[graph.launch[waits]]
        waits = waits[((size < 0) | (size > _SMALL_BYTES)) & ~self._fixed[graph.launch[waits]]]
        launch, exposed_s = graph.launch[waits], graph.exposed_s[waits]

        # The compute up to the next launch could hide a transfer.
        worked_s, launches = np.cumsum(graph.work_s), np.flatnonzero(graph.launches)
        following = np.append(launches, len(graph) - 1)[launches.searchsorted(waits, "right")]
        is_own = graph.process_index[following] == graph.process_index[waits]
        hidden_s = np.minimum(exposed_s, (worked_s[following] - worked_s[waits]) * is_own)
        # DDP's buckets and ops on side streams are already launched as early as they can be.
        hidden_s *= ~(graph.bucket & self._calls.waits_seen[graph.call])[launch]
        hidden_s *= ~self._calls.on_side_stream[graph.call[launch]]

        kinds = Groups.of(self._calls.transfer_key[graph.call[launch]])
        overlap = kinds.sum(hidden_s) / kinds.sum(exposed_s)
        # Where compute could hide under a third of an op, only a faster transfer can help. That
        # would speed up all such ops of its group, so they are one scenario.
        overlaps, group_key = overlap[kinds.ids] >= 1 / 3, self._calls.group_key[graph.call]
        fixes = Groups.of(overlaps, np.where(overlaps, kinds.ids, group_key[launch]))
        totals_s = fixes.sum(exposed_s) / self._rank_steps.count
        for fix in np.flatnonzero(totals_s >= least_gain_s(self._model.step_s)):
            own, first = fixes.ids == fix, fixes.firsts[fix]
            ops = np.isin(np.arange(len(graph)), launch[own])
            saved_s = Groups(launch[own], len(graph)).sum(hidden_s[own])
            if not overlaps[first]:
                keys = self._calls.transfer_key[graph.call]
                saved_s = graph.transfer_s * (np.isin(keys, keys[ops]) & ~self._fixed)
            yield ExposedCommunication(
                **self._fix(ops, Change(transfer_s=-saved_s)),
                exposed_s=totals_s[fix],
                overlap=overlap[kinds.ids[first]] * overlaps[first],
                are_buckets=bool(graph.bucket[launch[own]].all()),
            )


def _without(ops: Flags) -> Change:
    return Change(transfer_s=np.where(ops, -np.inf, 0))
