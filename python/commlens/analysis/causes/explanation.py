"""Says why some compute was slow, and how long all ranks wait for their data."""

from typing import NamedTuple

import polars as pl

from commlens.analysis.causes import sentences
from commlens.analysis.causes.attribution import LEAST_SHARE, Culprit, find_culprits
from commlens.analysis.causes.excess import excess_of, split_by_state
from commlens.analysis.causes.probes import UNSAMPLED, Activity
from commlens.analysis.whatif.contrasts import Spans
from commlens.analysis.whatif.findings import Cause, DataLoading

LEAST_SAMPLES = 10  # in the excess; at fewer, each is more than the least share
_LEAST_LOADING_S = 0.005  # per step. Collating and handing over a ready batch can take this long.


class Explanation(NamedTuple):
    """The causes of one slowdown. All are None where the input can't tell."""

    causes: tuple[Cause, ...] | None = None  # the largest first
    text: str | None = None
    main_kind: str | None = None  # of cause, if one accounts for half of the time
    fix: str | None = None  # for that kind


def explain(spans: Spans, activity: Activity) -> Explanation:
    """Without samples, the ranges and the GPU's times may still tell."""
    if spans.is_empty() or not activity.knows_of(spans):
        return Explanation()
    probes, resolution_s = activity.probe(spans)
    sampled = all(map(activity.is_sampled, spans["process_index"].unique()))
    excess = excess_of(probes if sampled else _unsampled(probes), sampled=sampled)
    too_few = sampled and excess["excess_s"].sum() < LEAST_SAMPLES * resolution_s
    culprits = [] if too_few else find_culprits(excess, activity.stacks, resolution_s)
    if activity.has_kernels:
        culprits = [each._replace(by_kernels=True) for each in culprits]
    culprits = [each for each in culprits if each.kind != "code" or each.frame or each.by_kernels]
    if not culprits and not sampled:
        return Explanation()
    causes = tuple(map(_cause, culprits))
    text = sentences.why_text(causes, too_few=too_few)
    if culprits and sum(each.share for each in culprits if each.kind == culprits[0].kind) >= 0.5:
        return Explanation(causes, text, culprits[0].kind, sentences.fix_for(culprits[0]))
    return Explanation(causes, text)


def _unsampled(probes: pl.DataFrame) -> pl.DataFrame:
    """Some ranks' stacks tell nothing without the others'."""
    kind = pl.col("kind").replace("compile", "code")
    return probes.with_columns(kind, stack=pl.lit(UNSAMPLED, pl.Int64), wait=0.0, helper_busy=0.0)


def _cause(culprit: Culprit) -> Cause:
    return Cause(
        cause=culprit.kind,
        share=culprit.share,
        site=culprit.frame and culprit.frame.site,
        function=culprit.frame and culprit.frame.function,
        module=culprit.module,
        thread=culprit.thread,
        stack=culprit.stack.texts if culprit.stack else (),
        text=sentences.cause_text(culprit),
    )


def find_data_loading(
    all_work: Spans, activity: Activity, steps: int, step_s: float
) -> DataLoading | None:
    """A loader that is slow on every rank makes none of them late, and so is no slowdown."""
    if all_work.is_empty():
        return None
    found = []
    for spans in all_work.partition_by("process_index"):
        if not activity.knows_of(spans):
            return None
        probes, resolution_s = activity.probe(spans)
        loading = probes.filter(kind="data").with_columns(factor=1.0, wait=0.0, gpu_busy=0.0)
        time_s = float(loading["length_s"].sum()) / steps
        if time_s < max(LEAST_SHARE * step_s, _LEAST_LOADING_S):
            return None
        found.append((time_s, loading, resolution_s))
    time_s, loading, resolution_s = min(found, key=lambda each: each[0])
    culprits = find_culprits(split_by_state(loading), activity.stacks, resolution_s)
    culprit = culprits[0] if culprits and culprits[0].share >= 0.5 else Culprit("data", 1, None)
    return DataLoading(
        time_s=time_s,
        share=time_s / step_s,
        site=culprit.frame and culprit.frame.site,
        function=culprit.frame and culprit.frame.function,
        message=sentences.loading_text(time_s, culprit),
        advice=sentences.LOADER_ADVICE,
    )
