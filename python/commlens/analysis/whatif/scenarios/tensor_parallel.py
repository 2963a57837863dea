"""Tensor parallelism makes a step wait for longer than the compute that it takes off a rank."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.significance import EXPOSED
from commlens.analysis.whatif.simulator import Change
from commlens.analysis.whatif.wording import Wording
from commlens.wording import time_text

# As a DeviceMesh and Megatron name such groups. FSDP2's own DTensors are on another.
_IS_TENSOR_PARALLEL = pl.col("group").str.contains(r"(?i)(^|_)(tp|tensor)(_|$)") | (
    (pl.col("purpose") == "dtensor").fill_null(False).mean().over("group") > 0.5
)


@dataclass(frozen=True, kw_only=True)
class CostlyTensorParallelism(Scenario):
    """The fix drops the group's ops, and has each rank do all the forward and backward work."""

    kind = "communication"
    title = "Costly tensor parallelism"
    bottleneck = "tensor parallelism"

    group: str
    exposed_s: float  # these two per rank and step
    saved_s: float

    def describe(self, words: Wording) -> str:
        return (
            f"the step waits {time_text(self.exposed_s)} for transfers on {self.group}, most for "
            f"{words.op}, and sharding saves at most {time_text(self.saved_s)} of compute"
        )


def find(model: StepModel) -> Iterator[Scenario]:
    if not (model.has_steps and model.has_all_ranks):
        return
    ops = model.launches_where(_IS_TENSOR_PARALLEL) & ~model.has_fix
    if not ops.any():
        return
    call = model.call_of(int(np.where(ops, model.wait_s.transfer_s, -1).argmax()))
    ops &= model.launches_where(pl.col("group_size") == call["group_size"])
    exposed_s = float(model.wait_s.transfer_s[ops].sum()) / model.rank_steps
    # Not all of a layer is sharded, so this is the most that can have been saved.
    sharded_s = (model.work_s - model.phase_s["data"]).clip(0)
    added_s = sharded_s * ((call["group_size"] or 1) - 1)
    saved_s = float(added_s.sum()) / model.rank_steps
    if exposed_s - saved_s >= EXPOSED * model.step_s:
        yield CostlyTensorParallelism(
            change=model.segments.change(added_s) + Change.without(ops),
            step_indices=model.every_step,
            launch=model.fix_ops(ops),
            cause="tensor_parallel",
            group=call["group"],
            exposed_s=exposed_s,
            saved_s=saved_s,
        )
