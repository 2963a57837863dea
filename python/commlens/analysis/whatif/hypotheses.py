"""Replays a job with more bandwidth, faster compute or more microbatches, for `--what-if`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags
from commlens.analysis.whatif.findings import WhatIf, WhatIfChange
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.pipelines import PipelineShape
from commlens.analysis.whatif.simulator import Change
from commlens.errors import InputError

_FORM = re.compile(r"(?:(compute|microbatches)|bandwidth(?::(.+))?)=([0-9]*\.?[0-9]+)", re.DOTALL)
_MOST = 1e6  # times, or microbatches, which is past any that a job could have
_MESH = "mesh_"  # a DeviceMesh puts this before the name of a dimension
_LISTED = 12  # groups, in a message


class Hypothesis(NamedTuple):
    """One thing to change, as in `bandwidth:tp=2`."""

    text: str
    what: str
    group: str | None
    value: float


def parse_hypotheses(texts: str | Sequence[str]) -> tuple[Hypothesis, ...]:
    found: dict[tuple[str, str | None], Hypothesis] = {}
    for text in [texts] if isinstance(texts, str) else texts:
        if not (match := _FORM.fullmatch(text)):
            raise InputError(
                f"the what-if {text!r} is none of bandwidth=2, bandwidth:GROUP=2, compute=2 and "
                "microbatches=16"
            )
        each = Hypothesis(text, match[1] or "bandwidth", match[2], float(match[3]))
        if not 1 / _MOST <= each.value <= _MOST:
            raise InputError(f"the what-if {text!r} needs a number above 0, up to {_MOST:,.0f}")
        if each.what == "microbatches" and not each.value.is_integer():
            raise InputError(f"the what-if {text!r} needs a whole number")
        if (earlier := found.setdefault((each.what, each.group), each)) is not each:
            raise InputError(f"the what-ifs {earlier.text!r} and {text!r} change the same thing")
    return tuple(found.values())


def predict(
    model: StepModel,
    pipeline: PipelineShape | None,
    hypotheses: Sequence[Hypothesis],
    step_s: float,
    between_s: float,
) -> WhatIf:
    """The mean step with all of them, and with each alone."""
    sets = [(), hypotheses, *([each] for each in hypotheses)]
    changes = [_change(model, pipeline, each, between_s) for each in sets]
    replayed_s = model.simulator.step_s(changes)
    together_s, *alone_s = (step_s * replayed_s[1:] / replayed_s[0]).tolist()
    return WhatIf(together_s, tuple(map(WhatIfChange, (each.text for each in hypotheses), alone_s)))


def _change(
    model: StepModel,
    pipeline: PipelineShape | None,
    hypotheses: Sequence[Hypothesis],
    between_s: float,
) -> Change:
    graph, change, finer = model.graph, Change(), 1.0
    bandwidth = np.ones(len(graph))
    # A group's own factor replaces that of all groups.
    for each in sorted(hypotheses, key=lambda each: each.group is not None):
        if each.what == "bandwidth":
            bandwidth[_in_group(model, each.group)] = each.value
        elif each.what == "compute":
            # Neither a loader nor a checkpoint gets faster with the device.
            compute_s = model.segments.work_s - model.phase_s["data"]
            other_s = model.phase_s["other"]
            compute_s -= other_s * min(between_s * model.rank_steps / max(other_s.sum(), 1e-12), 1)
            change += model.segments.change(compute_s * (1 / each.value - 1))
        elif pipeline is None:
            raise InputError(f"the what-if {each.text!r} needs a pipeline, and the job has none")
        else:
            finer = each.value / pipeline.microbatches

    def sped_up(transfer_s: np.ndarray) -> np.ndarray:
        latency_s = np.minimum(transfer_s, model.latency_s)
        return np.asarray(latency_s + (transfer_s - latency_s) / bandwidth)

    added_s = sped_up(graph.transfer_s) - graph.transfer_s
    if pipeline and finer != 1:
        added_s += sped_up(model.fixed_cost_s(pipeline)) * (finer - 1)
    return change + Change(transfer_s=added_s, bubble=1 / finer)


def _in_group(model: StepModel, name: str | None) -> Flags:
    if name is None:
        return model.graph.launches
    labels = model.call_fields["group"].gather(np.unique(model.graph.call)).drop_nulls().unique()
    if label := next((each for each in (name, _MESH + name) if each in labels), None):
        return model.launches_where(pl.col("group") == label)
    listed = ", ".join(labels.sort().head(_LISTED)) + ", ..." * (len(labels) > _LISTED)
    raise InputError(f"no group {name!r} runs ops in the job's steps; those that do are {listed}")
