"""All ranks' compute grows from step to step, as when something leaks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.arrays import Groups
from commlens.analysis.chance import LEAST_STEPS
from commlens.analysis.steps.pace import grows_steadily
from commlens.analysis.whatif.contrasts import SlowVsBaseline
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.segments import MEDIAN, over
from commlens.analysis.whatif.wording import Wording
from commlens.record.purposes import call_text
from commlens.wording import time_text

_STRETCHES = 20  # so that the first has only a twentieth of the growth in it
_PHASES = {"data": "loading data", "optimizer": "the optimizer"}


@dataclass(frozen=True, kw_only=True)
class Growth(Scenario):
    """The fix keeps each segment as long as it was before the growth began."""

    kind = "overhead"
    title = "Growing steps"
    bottleneck = "work that grows with each step"

    from_step: int | None  # None if it grows from the start
    first_s: float  # the median step, in the first stretch and in the last
    last_s: float
    phase: str | None  # in which most of the growth is

    def describe(self, words: Wording) -> str:
        since = "the start" if self.from_step is None else f"step {self.from_step}"
        where = f", in {_PHASES.get(self.phase, self.phase)}" if self.phase else ""
        return (
            f"step time grows steadily from {since}{where}, from {time_text(self.first_s)} to "
            f"{time_text(self.last_s)}"
        )


def find(model: StepModel) -> Iterator[Scenario]:
    table, segments = model.table, model.segments
    # The median rank's work, since neither a straggler nor a transfer is what grows here.
    if not model.has_steps or not grows_steadily(np.median(table.work_s, axis=1)):
        return
    steps = Groups.of(segments.step_index)
    count = min(_STRETCHES, steps.count // LEAST_STEPS)
    if count < 2:
        return
    stretch = steps.ids * count // steps.count
    level_s = over(Groups.of(segments.position, stretch).ids, model.work_s, MEDIAN)
    first_s = over(segments.position, np.where(stretch == 0, level_s, np.nan), MEDIAN)
    grown_s = np.minimum(np.nan_to_num(level_s - first_s), model.work_s)
    by_stretch_s = np.bincount(stretch, grown_s) / np.bincount(stretch)
    begun = int((by_stretch_s >= by_stretch_s.max() / _STRETCHES * 2).argmax())
    if is_from_start := begun <= count / 4:
        # The first stretch has grown already, at the rate that the rest then keeps up.
        middles = np.bincount(stretch, table.steps[segments.step_index]) / np.bincount(stretch)
        last_s = over(segments.position, np.where(stretch == count - 1, grown_s, np.nan), MEDIAN)
        before_s = np.nan_to_num(last_s) * min(middles[0] / np.ptp(middles), 1 / count)
        grown_s = np.minimum(grown_s + before_s, model.work_s)
    early, late = stretch < count / 4, stretch >= count * 3 / 4
    by_phase_s = {name: s[late].mean() - s[early].mean() for name, s in model.phase_s.items()}
    phase = max(by_phase_s, key=by_phase_s.__getitem__)

    tracking = np.flatnonzero(model.launches_where(pl.col("tracks_grad")))
    call = model.call_of(tracking[0]) if len(tracking) and phase == "backward" else None
    lengths_s = table.step_s[segments.step_index]
    change, launch = model.fix_work(-grown_s)
    yield Growth(
        change=change,
        step_indices=model.every_step,
        launch=launch,
        contrast=SlowVsBaseline(late, early),
        cause="tracked_parameters" if call else None,
        facts={"tracking": call and call_text(call["op"], None, None, call["where"])},
        from_step=None
        if is_from_start
        else int(table.steps[segments.step_index[stretch == begun - 1].min()]),
        first_s=float(np.median(lengths_s[stretch == 0])),
        last_s=float(np.median(lengths_s[stretch == count - 1])),
        phase=None if phase == "other" else phase,
    )
