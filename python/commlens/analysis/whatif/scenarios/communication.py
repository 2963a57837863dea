"""No rank is late, but the step waits for transfers that no compute overlaps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Groups
from commlens.analysis.whatif.advice import OWN, PURPOSE
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.significance import (
    EXPOSED,
    MIN_GAIN_S,
    SMALL_BYTES,
    TICK_S,
    least_gain_s,
)
from commlens.analysis.whatif.simulator import Change
from commlens.analysis.whatif.wording import Wording
from commlens.wording import size_text, time_text

WHEN_ACCUMULATING = ", and call FSDPModule.set_reshard_after_backward(is_last_microbatch)"


@dataclass(frozen=True, kw_only=True)
class ExposedCommunication(Scenario):
    """The fix overlaps the transfers with compute, or else has them take no time."""

    kind = "communication"
    title = "Exposed communication"
    bottleneck = "exposed communication"

    group: str | None
    exposed_s: float  # per rank and step
    count: float  # of the waits, likewise
    # Its share of what a healthy job has too. That is less if only a part of it can be overlapped,
    # or if other groups have exposed transfers as well.
    healthy_share: float

    def healthy_gain_s(self, gain_s: float, step_s: float) -> float:
        return max(EXPOSED * step_s * self.healthy_share, MIN_GAIN_S)

    def describe(self, words: Wording) -> str:
        waits = f"the step waits {time_text(self.exposed_s)} for transfers"
        waits += f" on {self.group}" if self.group else ""
        size = f" of {size_text(words.size_bytes)}" if words.size_bytes else ""
        if words.size_bytes is not None and words.size_bytes <= SMALL_BYTES and self.count > 1:
            return f"{waits} in {self.count:,.0f} small ops, most for those{size} in {words.op}"
        return f"{waits}, most for that{size} in {words.op}"


def find(model: StepModel) -> Iterator[Scenario]:
    # With ranks absent, a transfer can't be told from a wait for one of them.
    if not (model.has_steps and model.has_all_ranks):
        return
    graph, calls = model.graph, model.calls
    waits = np.flatnonzero((graph.exposed_s > 0) & ~model.has_fix[graph.launch])
    size = graph.bytes[graph.launch[waits]]
    small = (size >= 0) & (size <= SMALL_BYTES)
    # Every job has some latency, which is only worth a word where it is most of the step.
    if not (model.mostly_waits and graph.exposed_s[waits[small]].sum() > TICK_S * model.rank_steps):
        waits = waits[~small]
    launch, exposed_s = graph.launch[waits], graph.exposed_s[waits]

    # The compute up to the next launch could hide a transfer, if the user's own code launches it.
    worked_s, launches = np.cumsum(graph.work_s), np.flatnonzero(graph.launches)
    following = np.append(launches, len(graph) - 1)[launches.searchsorted(waits, "right")]
    is_same_rank = graph.process_index[following] == graph.process_index[waits]
    hidden_s = np.minimum(exposed_s, (worked_s[following] - worked_s[waits]) * is_same_rank)
    could_move = model.launches_where(PURPOSE == OWN) & ~graph.bucket
    hidden_s *= (could_move & ~(calls.on_side_stream | calls.receives)[graph.call])[launch]

    kinds = Groups.of(calls.transfer_key[graph.call[launch]])
    overlap = kinds.sum(hidden_s) / kinds.sum(exposed_s)
    # Where compute could hide under a third of an op, only a faster transfer can help. That
    # would speed up all such ops of its group, so they are one scenario.
    overlaps, group_key = overlap[kinds.ids] >= 1 / 3, calls.group_key[graph.call]
    fixes = Groups.of(overlaps, np.where(overlaps, kinds.ids, group_key[launch]))
    totals_s = fixes.sum(exposed_s) / model.rank_steps
    for fix in np.flatnonzero(totals_s >= least_gain_s(model.step_s)):
        own, first = fixes.ids == fix, fixes.firsts[fix]
        ops = np.isin(np.arange(len(graph)), launch[own])
        share = totals_s[fix] / totals_s.sum()
        if overlaps[first]:
            saved_s = Groups(launch[own], len(graph)).sum(hidden_s[own])
            share *= overlap[kinds.ids[first]]
        else:
            keys = calls.transfer_key[graph.call]
            ops = np.isin(keys, keys[ops]) & graph.launches & ~model.has_fix
            saved_s = graph.transfer_s * ops
        advice: dict[str, Any] = (
            {"cause": "could_overlap"} if overlaps[first] else _remedy(model, ops)
        )
        yield ExposedCommunication(
            **advice,
            launch=model.fix_ops(ops),
            change=Change(transfer_s=-saved_s),
            is_upper_bound=True,  # no link is that fast, and the compute may need the result
            step_indices=model.every_step,
            group=model.call_of(launch[first])["group"],
            exposed_s=totals_s[fix],
            count=own.sum() / model.rank_steps,
            healthy_share=share,
        )


def _remedy(model: StepModel, ops: Flags) -> dict[str, Any]:
    """A switch of the framework's that would save some of these transfers, if it has one."""
    graph = model.graph
    gathers = np.flatnonzero(ops & model.launches_where(pl.col("purpose") == "fsdp_unshard"))
    gathers = gathers[model.launches_where(pl.col("module").is_not_null())[gathers]]
    module = model.calls.caller_key[graph.call[gathers]]
    same = Groups.of(graph.process_index[gathers], graph.step[gathers], module)
    if same.count < len(gathers):
        again = np.isin(np.arange(len(graph)), np.delete(gathers, same.firsts))
        return {
            "purpose": "fsdp_unshard",
            "cause": "gathered_again",
            "facts": {"accumulating": WHEN_ACCUMULATING * bool(np.median(same.sizes) > 2)},
            "remedy": Change.without(again),
        }
    is_float32 = (pl.col("purpose") == "ddp_bucket") & (pl.col("dtype") == "float32")
    if (buckets := ops & model.launches_where(is_float32)).any():
        halved = Change(transfer_s=(model.latency_s - graph.transfer_s) / 2 * buckets)
        return {"purpose": "ddp_bucket", "cause": "float32", "remedy": halved}
    return {}
