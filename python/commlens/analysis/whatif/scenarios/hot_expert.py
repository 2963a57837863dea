"""An all-to-all sends some ranks more tokens than others, and their experts compute for longer."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from commlens.analysis.arrays import Floats, Groups, Integers
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.significance import JITTER
from commlens.analysis.whatif.simulator import Change
from commlens.analysis.whatif.wording import Wording


@dataclass(frozen=True, kw_only=True)
class HotExpert(Scenario):
    """The fix moves tokens to the other ranks, and with them the work that they take."""

    kind = "imbalance"
    title = "Hot expert"
    bottleneck = "a hot expert"
    balances = True
    names_hosts = False

    load: float  # of the busiest rank, in a mean all-to-all, as a multiple of an even share

    def healthy_gain_s(self, gain_s: float, step_s: float) -> float:
        return gain_s * JITTER / (self.load - 1)  # no router is exact

    def describe(self, words: Wording) -> str:
        who = words.who if words.ranks else "a different rank each time"
        return (
            f"the splits of {words.op} send {who} {self.load:.2g} times an even share of the "
            "tokens, and the other ranks wait while those are computed"
        )


def find(model: StepModel) -> Iterator[Scenario]:
    graph, calls, segments = model.graph, model.calls, model.segments
    rows = np.flatnonzero(graph.launches & graph.matched & (calls.received[graph.call] >= 0))
    if not len(rows):
        return
    ops = Groups.of(graph.operation[rows])
    received, sent = (
        _surplus(ops, each[graph.call[rows]]) for each in (calls.received, calls.sent)
    )
    # Tokens go out unevenly in a dispatch, and come back from there in a combine.
    more_out = ops.sum(received**2) - ops.sum(sent**2)
    dispatches, combines = more_out > 0, more_out < 0
    if not dispatches.any() or not combines.any():
        return
    if (load := 1 + float(ops.max(received)[dispatches].mean())) <= 1 + JITTER:
        return
    received *= dispatches[ops.ids]

    # A segment's tokens are those of its rank's last all-to-all in the step.
    closed, here = segments.of_action[rows], np.arange(len(segments))
    last = closed.searchsorted(here) - 1
    cell = segments.rank_index * len(model.table.steps) + segments.step_index
    surplus = received[last] * ((last >= 0) & (cell[closed[last]] == cell))
    added_s = -_work_of_even_share_s(model, surplus) * surplus
    change, _ = model.fix_work(added_s)
    _compare_without(model, added_s)

    # An all-to-all takes as long as its busiest rank does.
    busiest = 1 + np.maximum(ops.max(received), ops.max(sent))[ops.ids]
    saved_s = np.zeros(len(graph))
    saved_s[rows] = (graph.transfer_s - model.latency_s)[rows] * (1 - 1 / busiest)
    yield HotExpert(
        change=change + Change(transfer_s=-saved_s),
        step_indices=model.every_step,
        launch=int(rows[received.argmax()]),
        rank_indices=_always_busy(model.rank_index[rows], received, dispatches[ops.ids], load),
        cause="hot_expert",
        load=load,
    )


def _surplus(ops: Groups, size_bytes: Floats) -> Floats:
    """How much more than an even share each rank has, as a share of that."""
    even = (ops.sum(size_bytes) / ops.sizes)[ops.ids]
    return np.asarray((size_bytes - even) / even.clip(1))


def _work_of_even_share_s(model: StepModel, surplus: Floats) -> Floats:
    """By segment, the slope of work against tokens at its position. It is at most all the work."""
    peers, positions = model.segments.across_peers, Groups.of(model.segments.position)
    more_s = model.work_s - (peers.sum(model.work_s) / peers.sizes)[peers.ids]
    slope_s = positions.sum(more_s * surplus) / positions.sum(surplus**2).clip(1e-12)
    return np.asarray(slope_s.clip(0, positions.sum(model.work_s) / positions.sizes)[positions.ids])


def _compare_without(model: StepModel, added_s: Floats) -> None:
    """A rank is a straggler only for work that its tokens don't explain."""
    segments, by_step_s = model.segments, np.zeros(model.table.work_s.shape)
    np.add.at(by_step_s, (segments.step_index, segments.rank_index), added_s)
    sampled = np.isin(model.every_step, segments.step_index)
    by_step_s[~sampled] = by_step_s[sampled].mean(axis=0)
    model.compare_peers(model.table.work_s + by_step_s)


def _always_busy(
    rank_index: Integers, surplus: Floats, is_dispatch: np.ndarray, load: float
) -> Integers:
    """The ranks that on average have over half of the busiest rank's surplus."""
    counts = np.bincount(rank_index, is_dispatch).clip(1)
    return np.flatnonzero(np.bincount(rank_index, surplus) / counts > (load - 1) / 2)
