"""Tells apart the kinds of round of a job that doesn't train, such as prefill and decode."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from commlens.analysis.arrays import Flags, Floats, Integers
from commlens.analysis.chance import LEAST_STEPS, find_excess
from commlens.analysis.steps.run_steps import RunSteps
from commlens.analysis.whatif.findings import StepKind
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.significance import least_gain_s

_MOST_KINDS = 8  # a job with more regions than that names its requests, and not their kinds
_LARGER = 4  # times the usual round's bytes. A batch of sequences grows by less, and a prompt more.


def find_step_kinds(model: StepModel, steps: RunSteps) -> tuple[StepKind, ...]:
    """By the op that moves most in each step. It is empty if all steps are of one kind."""
    main_call = steps.main_call[steps.steady]
    if not (known := main_call >= 0).any():
        return ()
    names = _names(model.call_fields[main_call[known]])
    kinds = _kinds(model, names, steps.steady_numbers[known], steps.lengths_s[steps.steady][known])
    return kinds if len(kinds) > 1 else ()


def marked_step_kinds(
    model: StepModel, steps: RunSteps, by_step: Mapping[int, str]
) -> tuple[StepKind, ...]:
    """The kinds that an inference engine has named itself."""
    names = pl.Series([by_step[number] for number in steps.steady_numbers.tolist()])
    return _kinds(model, names, steps.steady_numbers, steps.lengths_s[steps.steady])


def _kinds(
    model: StepModel, names: pl.Series, numbers: Integers, lengths_s: Floats
) -> tuple[StepKind, ...]:
    kinds = [
        _kind(model, name, np.isin(model.table.steps, numbers[own]), lengths_s[own])
        for name in names.unique(maintain_order=True)
        if (own := (names == name).to_numpy()).any()
    ]
    return tuple(sorted(kinds, key=lambda each: -each.count))


def _names(calls: pl.DataFrame) -> pl.Series:
    """A region's name, or else the op's, if it is another; or else by how many tokens it has."""
    shape = pl.col("input_shapes").list.first()
    is_long = (
        pl.when(shape.list.len() == 3)  # batch, sequence and hidden size, of which one may be 1
        .then(shape.list.get(1, null_on_oob=True) > 1)
        .otherwise(pl.col("bytes") >= _LARGER * pl.col("bytes").median())
        .fill_null(False)
    )
    # Only a tensor with a hidden size is taken for a model's activations.
    long, short = (
        ("prefill", "decode")
        if calls.select((shape.list.len() > 1).all()).item()
        else ("large ops", "small ops")
    )
    ways = calls.select(
        region=pl.col("region").fill_null("outside regions"),
        line=pl.format("{} at {}", "op", pl.col("where").fill_null("an unknown line")),
        size=pl.when(is_long).then(pl.lit(long)).otherwise(pl.lit(short)),
    )
    return next((each for each in ways if 1 < each.n_unique() <= _MOST_KINDS), ways["size"])


def _kind(model: StepModel, name: str, judged: Flags, lengths_s: np.ndarray) -> StepKind:
    p50_s, p90_s, p99_s = np.quantile(lengths_s, [0.5, 0.9, 0.99]).tolist()
    work_s, share = model.table.work_s[judged], None
    late_s = np.zeros(len(model.ranks))
    if judged.any() and (step_s := model.table.step_s[judged].mean()) > 0:
        share = float(np.clip(1 - work_s.mean() / step_s, 0, 1))
    if judged.sum() >= LEAST_STEPS and model.table.is_comparable:
        for members in (each for each in model.peers.members if len(each) > 1):
            excess_s, is_slow = find_excess(work_s[:, members], least_gain_s(p50_s))
            late_s[members] = (excess_s * is_slow).mean(axis=0)
    is_late = late_s.max() >= least_gain_s(p50_s)
    return StepKind(
        name=name,
        count=len(lengths_s),
        p50_s=p50_s,
        p90_s=p90_s,
        p99_s=p99_s,
        communication_share=share,
        straggler=int(model.ranks[late_s.argmax()]) if is_late else None,
        straggler_delay_s=float(late_s.max()) if is_late else None,
    )
