"""Every rank waits for its data loader, which makes none of them late."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from commlens.analysis.arrays import Groups
from commlens.analysis.causes.explanation import Explanation, explain_loading
from commlens.analysis.whatif.contrasts import SlowVsBaseline
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.significance import MIN_GAIN_S
from commlens.analysis.whatif.wording import Wording
from commlens.wording import time_text

# Collating and handing over a ready batch can take this much of a step, and this long.
_LEAST_SHARE, _LEAST_S = 0.1, 0.005


@dataclass(frozen=True, kw_only=True)
class SlowLoading(Scenario):
    """The fix has each batch ready when it is asked for."""

    kind = "overhead"
    title = "Slow data loading"
    bottleneck = "data loading"

    time_s: float  # per step, on the rank where it is least

    def explain(self, model: StepModel) -> Explanation:
        assert self.contrast
        return explain_loading(self.contrast.spans(model.graph, model.segments), model.activity)

    def describe(self, words: Wording) -> str:
        return (
            f"every rank spends at least {time_text(self.time_s)} of each step in the data loader"
        )


def find(model: StepModel) -> Iterator[Scenario]:
    if not model.has_steps:
        return
    segments = model.segments
    loading_s = (model.phase_s["data"] + model.work_s - segments.work_s).clip(0, model.work_s)
    time_s = float(Groups.of(segments.rank_index).sum(loading_s).min()) / len(model.sample.steps)
    if time_s < max(_LEAST_SHARE * model.step_s, _LEAST_S):
        return
    # Without workers, one of them loads a batch in `time_s`. With some, all take the whole step.
    # They must keep up with what is left of the step once all else is fixed.
    busy_s = (model.work_s - loading_s).sum() + model.wait_s.transfer_s.sum()
    rest_s = max(float(busy_s) / model.rank_steps, MIN_GAIN_S)
    if model.activity.loads_in_process(int(model.table.process_indices[0])):
        workers = f" from 0 to {math.floor(time_s / rest_s) + 1} or more"
    else:
        workers = f" to {math.ceil(1 + time_s / rest_s)} times as many"
    change, launch = model.fix_work(-loading_s)
    yield SlowLoading(
        change=change,
        step_indices=model.every_step,
        launch=launch,
        contrast=SlowVsBaseline(loading_s > 0, np.zeros(len(segments), np.bool_)),
        facts={"workers": workers},
        time_s=time_s,
    )
