"""A pipeline's stages are idle while it fills and drains, or ranks take turns in some other way."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.pipelines import PipelineShape
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.significance import TICK_S
from commlens.analysis.whatif.simulator import Change
from commlens.analysis.whatif.wording import Wording
from commlens.wording import share_text, time_text

# Passes for each stage, from which GPipe's authors found the bubble negligible. A job that has so
# many is healthy, and finer microbatches would use its devices worse.
_ENOUGH = 4


@dataclass(frozen=True, kw_only=True)
class Bubble(Scenario):
    """The fix cuts the batch finer or interleaves, which shortens the filling and the draining."""

    kind = "bubble"
    title = "Pipeline bubble"
    bottleneck = "the pipeline bubble"
    is_by_design = True

    idle_s: float  # per step, with equal stages and instant transfers
    step_s: float
    pipeline: PipelineShape | None = None

    @property
    def _idle(self) -> str:
        return f"{time_text(self.idle_s)}, or {share_text(self.idle_s / self.step_s)} of a step"

    def describe(self, words: Wording) -> str:
        assert self.pipeline
        return f"with {self.pipeline.text}, even equal stages are idle for {self._idle}"


@dataclass(frozen=True, kw_only=True)
class TakingTurns(Bubble):
    """Outside a pipeline. The fix, which is only a bound, lets the ranks work at the same time."""

    title = "Ranks take turns"
    bottleneck = "that ranks take turns"

    def describe(self, words: Wording) -> str:
        return (
            f"even with equal work a rank is idle for {self._idle}, "
            f"while ranks with other ops compute, most of it in {words.op}"
        )


def find(model: StepModel) -> Iterator[Scenario]:
    if not (model.has_steps and model.has_all_ranks and model.crosses_roles.any()):
        return
    waits_s = model.bubble_s
    if not (idle_s := float(waits_s.sum()) / model.rank_steps) >= TICK_S:
        return
    pipeline, launch = model.pipeline, int(waits_s.argmax())
    change, cause, count = _remedy(model, pipeline) if pipeline else (None, None, 0)
    if change or model.mostly_waits:
        yield (Bubble if pipeline else TakingTurns)(
            change=change or Change(bubble=0),
            is_upper_bound=change is None,
            step_indices=model.every_step,
            launch=launch,
            cause=cause,
            facts={"microbatches": count},
            idle_s=idle_s,
            step_s=float(model.table.step_s.mean()),
            pipeline=pipeline,
        )


def _remedy(model: StepModel, shape: PipelineShape) -> tuple[Change | None, str | None, int]:
    """The change that the job's shapes allow, its key among the advice, and the microbatches."""
    now, wanted = shape.microbatches, -(-_ENOUGH * shape.stages // shape.chunks)
    if now >= wanted:
        return None, None, now
    # Only a count that divides the batch gives equal microbatches.
    batch = now * (shape.samples or 1)
    counts = [each for each in range(now + 1, min(batch, 2 * wanted) + 1) if batch % each == 0]
    counts = [each for each in counts if shape.chunks == 1 or each % shape.stages == 0]
    if count := min(counts, key=lambda each: abs(np.log(each / wanted)), default=0):
        added_s = model.fixed_cost_s(shape) * (count / now - 1)
        return Change(transfer_s=added_s, bubble=now / count), "few_microbatches", count
    if shape.chunks == 1 and now % shape.stages == 0:
        twice_s = model.graph.transfer_s * model.calls.is_message[model.graph.call]
        return Change(transfer_s=twice_s, bubble=1 / 2), "one_chunk", now
    return None, None, now
