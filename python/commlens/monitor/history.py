"""Remembers where a job's steps went, to say what has changed once they get longer."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from commlens.analysis.steps.pace import SlowerFrom
from commlens.analysis.whatif.findings import Slowdown
from commlens.monitor.alerts import SlowerStep, key_of
from commlens.monitor.status import LiveStatus, StepParts
from commlens.wording import time_text

_REMEMBERED = 320  # analyses. A change is noticed at most 300 steps late
_MOST = 0.5  # of a change, which its cause must account for


class _Analysed(NamedTuple):
    last_step: int
    costs_s: dict[object, float]  # of the slowdowns
    parts: StepParts


class History:
    """Keeps the monitor's earlier analyses, to compare a slower job with."""

    def __init__(self) -> None:
        self._analysed: deque[_Analysed] = deque(maxlen=_REMEMBERED)

    def add(self, last_step: int, status: LiveStatus) -> None:
        """The status must cover no step after `last_step`, or a change would pass for old."""
        if status.parts and (not self._analysed or self._analysed[-1].last_step < last_step):
            # Of several with one key, the costliest comes last and is kept.
            slowdowns = sorted(status.verdict.slowdowns, key=_cost_s)
            costs_s = {key_of(each): _cost_s(each) for each in slowdowns}
            self._analysed.append(_Analysed(last_step, costs_s, status.parts))

    def explain(self, slower: SlowerFrom, status: LiveStatus) -> SlowerStep:
        """`status` is of the steps since the change."""
        earlier = (each for each in reversed(self._analysed) if each.last_step < slower.step)
        before = next(earlier, None)

        def growth_s(slowdown: Slowdown) -> float:
            # If it isn't known what that cost before, it can't have been more than the whole step.
            was_s = before.costs_s.get(key_of(slowdown), 0) if before else slower.before_s
            return _cost_s(slowdown) - was_s

        least_s = _MOST * (slower.after_s - slower.before_s)
        # A bubble only grows with the work that fills the pipeline.
        causes = (each for each in status.verdict.slowdowns if each.kind != "bubble")
        came = tuple(each for each in causes if growth_s(each) >= least_s)
        if came:
            why = came[0].message
        elif status.verdict.doubt:
            why = f"The records can't tell why: {status.verdict.doubt}."
        elif before and status.parts and before.parts.ranks == status.parts.ranks:
            why = _what_grew(slower, least_s, before.parts, status.parts, status.verdict.slowdowns)
        else:
            why = "Too few steps before that were analysed to tell why."
        message = f"{slower.text} {why}"
        return SlowerStep(slower.step, slower.before_s, slower.after_s, message, came)


def _cost_s(slowdown: Slowdown) -> float:
    """Two that come together may hide each other."""
    return max(slowdown.cost_s, slowdown.cost_once_others_mended_s)


def _what_grew(
    slower: SlowerFrom,
    least_s: float,
    before: StepParts,
    after: StepParts,
    slowdowns: Sequence[Slowdown],
) -> str:
    def change(before_s: float, after_s: float) -> str:
        return f"{time_text(after_s)} per step ({time_text(before_s)} before)"

    work = change(float(before.work_s.mean()), float(after.work_s.mean()))
    transfers = change(before.for_transfers_s, after.for_transfers_s)
    if after.for_transfers_s - before.for_transfers_s >= least_s:
        which = [each.message for each in slowdowns if each.kind in ("communication", "link")]
        return " ".join([f"The ranks wait longer for transfers: {transfers}.", *which[:1]])
    # In proportion, since a stage of a pipeline works for only a part of each step.
    if (after.work_s >= before.work_s * (1 + least_s / slower.before_s)).all():
        return f"All ranks compute for longer between their ops: {work}."
    return (
        f"No one cause accounts for that. On average a rank computes for {work}, waits for others "
        f"{change(before.for_peers_s, after.for_peers_s)} and for transfers {transfers}."
    )
