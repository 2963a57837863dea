"""Adds a job's phases and waits up to its step."""

import dataclasses

import numpy as np
import polars as pl

from commlens.analysis.arrays import Floats, Groups
from commlens.analysis.whatif.findings import Budget, BudgetPart, StageBudget
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.pipelines import PipelineShape
from commlens.tables.groups import GIVEN_LABEL

_COMPUTE = ("data", "forward", "backward", "optimizer", "other")
_ORDER = pl.Enum([*_COMPUTE, "bubble", "communication", "waiting", "between"])
_KEY = ["part", "group"]
_CELL = ["stage", "step"]
_TIME_S = pl.col("time_s")


def find_budget(
    model: StepModel, pipeline: PipelineShape | None, step_s: float, between: pl.DataFrame
) -> Budget:
    """`between` has the `between_s` of each `step` whose mean length is `step_s`.

    The shares are those of the simulated steps, which in a long run are a sample.
    """
    stage = model.peers.stage * (pipeline is not None)
    sizes, weights = np.bincount(stage), model.sample.weight
    cells = _cells(model, stage, model.bubble_s if pipeline else np.zeros(len(model.graph)))
    cells = cells.with_columns(_TIME_S / pl.Series(sizes).gather(cells["stage"]))
    cells = _without_between(cells.join(between, "step"))
    weight = pl.col("step").replace_strict(model.sample.steps, weights / weights.sum())
    between_s = float(between["between_s"].to_numpy().mean())
    stages = (
        cells.group_by("stage", *_KEY, maintain_order=True)
        .agg((_TIME_S * weight).sum())
        .with_columns(_TIME_S * (step_s - between_s) / _TIME_S.sum().over("stage"))
        .fill_nan(0)
    )
    dimensions = _dimensions(model)

    def parts(rows: pl.DataFrame, count: int) -> tuple[BudgetPart, ...]:
        sums = rows.group_by(_KEY, maintain_order=True).agg(_TIME_S.sum() / count)
        ordered = [*sums.sort(_KEY).rows(), ("between", None, between_s)]
        return tuple(
            BudgetPart(part, group, time_s, time_s / step_s, dimensions.get(group))
            for part, group, time_s in ordered
            if time_s > 0
        )

    return Budget(
        parts=parts(stages, len(sizes)),
        stages=tuple(
            StageBudget(
                each,
                tuple(model.ranks[stage == each].tolist()),
                parts(stages.filter(stage=each), 1),
            )
            for each in range(len(sizes) if pipeline else 0)
        ),
        pipeline=pipeline.text if pipeline else None,
        splits_waits=model.table.is_comparable and model.has_all_ranks,
    )


def with_idle_part(parts: tuple[BudgetPart, ...], idle_s: float) -> tuple[BudgetPart, ...]:
    """Puts back the idle time, which was taken out of the clocks before the steps were judged."""
    if not (parts and idle_s):
        return parts
    whole = (*parts, BudgetPart("idle", None, idle_s, 0, None))
    step_s = sum(each.time_s for each in whole)
    return tuple(dataclasses.replace(each, share=each.time_s / step_s) for each in whole)


def _cells(model: StepModel, stage: np.ndarray, bubble_s: Floats) -> pl.DataFrame:
    """The `time_s` of each part, summed over a stage's ranks, in each step."""
    graph, segments, frames = model.graph, model.segments, []

    def add(part: str, time_s: Floats, keys: dict[str, np.ndarray], group: pl.Expr) -> None:
        sums = Groups.of(*keys.values())
        frame = pl.DataFrame({name: key[sums.firsts] for name, key in keys.items()})
        frame = frame.select(
            *_CELL, part=pl.lit(part, _ORDER), group=group, time_s=sums.sum(time_s)
        )
        frames.append(frame.filter(_TIME_S > 0))

    none = pl.lit(None, pl.String)
    keys = {"stage": stage[segments.rank_index], "step": model.table.steps[segments.step_index]}
    for part in _COMPUTE:
        add(part, model.phase_s[part], keys, none)
    keys = {"stage": stage[model.rank_index], "step": graph.step}
    add("bubble", bubble_s, keys, none)
    labels = model.call_fields["group"]
    distinct = labels.unique().sort()
    label = labels.replace_strict(distinct, range(len(distinct))).to_numpy()[graph.call]
    keys, group = keys | {"label": label}, pl.lit(distinct).gather(pl.col("label"))
    add("communication", model.wait_s.transfer_s, keys, group)
    add("waiting", model.wait_s.for_peers_s - bubble_s, keys, group)
    return pl.concat(frames)


def _without_between(cells: pl.DataFrame) -> pl.DataFrame:
    """Takes the time between steps out of the parts that are longer than in a step without any.

    So a rank's wait for another's checkpoint goes too, wherever in the step it falls.
    """
    is_plain = pl.col("between_s") == 0
    plain_steps = cells.filter(is_plain)["step"].n_unique()
    usual_s = _TIME_S.filter(is_plain).sum().over("stage", *_KEY) / max(plain_steps, 1)
    cells = cells.with_columns(excess_s=(_TIME_S - usual_s).clip(0), left_s="between_s")
    # What fits no phase goes first, and a slow batch in the same step stays the loader's.
    for chosen in (pl.col("part") == "other", pl.col("part") != "other"):
        excess_s = pl.col("excess_s") * chosen
        share = (pl.col("left_s") / excess_s.sum().over(_CELL).clip(1e-12)).clip(0, 1)
        taken_s = excess_s * share
        cells = cells.with_columns(_TIME_S - taken_s, pl.col("left_s") - taken_s.sum().over(_CELL))
    return cells


def _dimensions(model: StepModel) -> dict[str | None, str]:
    """By label. Groups without a name are of one dimension if they run the same lines."""
    rows = np.unique(model.graph.call)
    groups = (
        model.call_fields.select("group", "group_size", given=GIVEN_LABEL)[rows]
        .with_columns(line=model.calls.line[rows])
        .drop_nulls("group")
        .group_by("group")
        .agg(pl.col("given", "group_size").first(), lines=pl.col("line").unique().sort())
        .sort(pl.col("group").str.len_chars(), "group")
    )
    peers = pl.len().over("given", "lines")
    first = pl.col("group").first().over("given", "lines")
    several = pl.format("{} and {} more", first, peers - 1)
    return dict(
        groups.select(
            "group", pl.when(peers > 1).then(several).otherwise(first).alias("name")
        ).rows()
    )
