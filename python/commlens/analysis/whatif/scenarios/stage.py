"""The ranks of one role, such as a pipeline stage, have more work than the others."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from commlens.analysis.arrays import Floats, Groups
from commlens.analysis.chance import Noise
from commlens.analysis.whatif.contrasts import SlowVsBaseline
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.segments import MEDIAN, over
from commlens.analysis.whatif.significance import TICK_S
from commlens.analysis.whatif.wording import Wording
from commlens.wording import numbers_text


@dataclass(frozen=True, kw_only=True)
class HeavyStage(Scenario):
    """The fix evens the roles' work out, and keeps its sum.

    Work that lies outside the schedule, as a loader's does, can't be shared out, and is taken away.
    """

    kind = "stage"
    title = "Unbalanced stages"
    bottleneck = "an unbalanced stage"
    balances = True

    ratio: float  # of its work to the others'
    stages: tuple[int, ...]  # empty unless the roles are the stages of a pipeline
    end: str | None  # "first" or "last", if it is that stage alone

    def describe(self, words: Wording) -> str:
        times = f"{self.ratio:.2g} times" if self.ratio < 10 else "over ten times"
        if not self.stages:
            runs, has = words.verb("runs", "run"), words.verb("has", "have")
            return f"{words.who} {runs} other ops than the rest, and {has} {times} their compute"
        name = f"pipeline {numbers_text('stage', self.stages)}"
        name = f"the {self.end} pipeline stage" if self.end else name
        has = "has" if len(self.stages) == 1 else "have"
        return f"{name}, on {words.who}, {has} {times} the compute of the others"


def find(model: StepModel) -> Iterator[Scenario]:
    segments, peers = model.segments, model.peers
    if not (model.has_steps and model.has_all_ranks):
        return
    cells = Groups.of(segments.step_index, segments.rank_index)
    role, cells_s = segments.role[cells.firsts], cells.sum(model.work_s)
    work_s, sizes = Groups.of(role).max(over(role, cells_s, MEDIAN)), np.bincount(peers.role)
    even_s = np.average(work_s, weights=sizes)
    heavy = work_s > (even_s + work_s.max()) / 2
    if not heavy.any() or heavy.all():
        return
    others_s = np.average(work_s[~heavy], weights=sizes[~heavy])
    outside_s = _outside_schedule_s(model, work_s - others_s) * heavy[segments.role]
    if is_outside := outside_s.any():
        heavy = np.isin(np.arange(len(sizes)), segments.role[outside_s > 0])
    heavy_s = np.average(work_s[heavy], weights=sizes[heavy])
    named, by_step_s = heavy[peers.role], cells_s.reshape(-1, len(peers.role))
    lead_s = by_step_s[:, named].mean(axis=1) - by_step_s[:, ~named].mean(axis=1)
    by_chance_s = Noise(lead_s).chance_level(len(lead_s), len(sizes)) if len(lead_s) > 1 else 0
    if heavy_s - others_s < max(by_chance_s, TICK_S):
        return
    change, launch = model.fix_work(-outside_s if is_outside else _evening_s(model, work_s))
    stages, last_stage = np.unique(peers.stage[named]), int(peers.stage.max())
    is_pipeline = peers.stage.min() == 0 < last_stage
    whole_stages = is_pipeline and (np.isin(peers.stage, stages) == named).all()
    end = {(0,): "first", (last_stage,): "last"}.get(tuple(stages.tolist()))
    one_host = named.sum() == 1 or len(set(model.hosts[named])) == 1 < len(set(model.hosts))
    theirs = named[segments.rank_index]
    yield HeavyStage(
        change=change,
        step_indices=model.every_step,
        launch=launch,
        rank_indices=np.flatnonzero(named),
        excess_s=np.broadcast_to((work_s - others_s)[peers.role] * named, model.excess_s.shape),
        contrast=SlowVsBaseline(theirs, ~theirs, by_step=True),
        ratio=heavy_s / others_s if others_s else np.inf,
        stages=tuple(stages.tolist()) if whole_stages else (),
        end=end,
        cause="heavy_stage" if whole_stages and not is_outside else None,
        facts={
            "it": "it" if len(stages) == 1 else "them",
            "other": {"first": "later", "last": "earlier", None: "the other"}[end],
            "unless": ", unless it is its device that is slow" * bool(one_host),
        },
    )


def _evening_s(model: StepModel, work_s: Floats) -> Floats:
    """What to add to each segment, given each role's work in a step.

    Layers take their passes and their share of the optimizer with them, but not the loader.
    """
    segments, sizes = model.segments, np.bincount(model.peers.role)
    roles, kept = Groups.of(segments.role), model.work_s / segments.work_s.clip(1e-12)
    data_s, optimizer_s = (model.phase_s[name] * kept for name in ("data", "optimizer"))
    added_s = np.zeros(len(segments))
    for part_s in (optimizer_s, model.work_s - data_s - optimizer_s):
        role_s = work_s * roles.sum(part_s) / roles.sum(model.work_s).clip(1e-12)
        even_s = np.average(role_s, weights=sizes)
        scale = np.divide(even_s, role_s, out=np.ones(len(role_s)), where=role_s > 0)
        added_s += part_s * (scale[segments.role] - 1)
    return added_s


def _outside_schedule_s(model: StepModel, excess_s: Floats) -> Floats:
    """By segment, a role's excess if most of it comes before its first op or after its last."""
    segments = model.segments
    cells = Groups.of(segments.step_index, segments.rank_index)
    rows, usual_s = np.arange(len(segments)), over(segments.position, model.work_s, MEDIAN)
    at_edge = (rows == cells.firsts[cells.ids]) | (rows == cells.max(rows)[cells.ids])
    longest_inside_s = Groups.of(segments.role).max(usual_s * ~at_edge)[segments.role]
    beyond_s, own_s = usual_s - longest_inside_s, excess_s[segments.role]
    is_outside = at_edge & (longest_inside_s > 0) & (2 * beyond_s > own_s)
    return np.where(is_outside, np.minimum(own_s, model.work_s).clip(0), 0)
