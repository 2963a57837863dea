"""Peer ranks have unequal work in each step, and a different one is last each time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from commlens.analysis.arrays import Groups
from commlens.analysis.chance import LEAST_STEPS
from commlens.analysis.whatif.contrasts import SlowVsBaseline
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.significance import JITTER, TICK_S
from commlens.analysis.whatif.wording import Wording


@dataclass(frozen=True, kw_only=True)
class Imbalance(Scenario):
    """The fix evens the peers' work out within each step, and keeps its sum."""

    kind = "imbalance"
    title = "Load imbalance"
    bottleneck = "load imbalance"
    balances = True

    deviation: float  # the mean, as a share of the work
    jitter_share: float  # of that, which equal work has too

    def healthy_gain_s(self, gain_s: float, step_s: float) -> float:
        return gain_s * self.jitter_share

    def describe(self, words: Wording) -> str:
        return (
            f"a different rank is last each time, as peer ranks' compute before {words.op} "
            f"differs by {self.deviation:.0%} on average"
        )


def find(model: StepModel) -> Iterator[Scenario]:
    peers, steps = model.segments.across_peers, Groups.of(model.segments.step_index)
    if not model.has_steps or steps.count < LEAST_STEPS:
        return
    added_s = (peers.sum(model.work_s) / peers.sizes)[peers.ids] - model.work_s
    # A few ranks lie nearer to their own mean than many do.
    apart_s = np.abs(added_s) * np.sqrt(peers.sizes / (peers.sizes - 1).clip(1))[peers.ids]
    uneven_s, work_s = (
        float(np.median(steps.sum(each))) / len(model.ranks) for each in (apart_s, model.work_s)
    )
    if uneven_s > (jitter_s := max(JITTER * work_s, TICK_S)):
        change, launch = model.fix_work(added_s)
        yield Imbalance(
            change=change,
            step_indices=model.every_step,
            launch=launch,
            contrast=SlowVsBaseline(added_s < 0, added_s > 0),
            cause="uneven_work",
            deviation=uneven_s / work_s,
            jitter_share=jitter_s / uneven_s,
        )
