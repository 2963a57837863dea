"""Gives a verdict's slowdowns their causes."""

import dataclasses

import polars as pl

from commlens.analysis.causes import sentences
from commlens.analysis.causes.attribution import LEAST_SHARE, Culprit, find_culprits
from commlens.analysis.causes.excess import excess_of, split_by_state
from commlens.analysis.causes.probes import UNSAMPLED, Activity
from commlens.analysis.whatif.contrasts import Spans
from commlens.analysis.whatif.findings import Cause, DataLoading, Evidence, Slowdown, Verdict
from commlens.tables.job import Tables

_LEAST_SAMPLES = 10  # in the excess; at fewer, each is more than the least share
_LEAST_LOADING_S = 0.005


def explain(tables: Tables, verdict: Verdict, evidence: Evidence) -> Verdict:
    activity = Activity(tables)
    slowdowns = tuple(
        slowdown if spans is None or spans.is_empty() else _explained(slowdown, spans, activity)
        for slowdown, spans in zip(verdict.slowdowns, evidence.of_slowdowns, strict=True)
    )
    return dataclasses.replace(
        verdict, slowdowns=slowdowns, data_loading=_data_loading(evidence, activity)
    )


def _explained(slowdown: Slowdown, spans: Spans, activity: Activity) -> Slowdown:
    """Without samples, the ranges and the GPU's times may still tell."""
    if not activity.knows_of(spans):
        return slowdown
    probes, resolution_s = activity.probe(spans)
    sampled = all(map(activity.is_sampled, spans["process_index"].unique()))
    excess = excess_of(probes if sampled else _unsampled(probes), sampled=sampled)
    too_few = sampled and excess["excess_s"].sum() < _LEAST_SAMPLES * resolution_s
    culprits = [] if too_few else find_culprits(excess, activity.stacks, resolution_s)
    if activity.has_kernels:
        culprits = [each._replace(by_kernels=True) for each in culprits]
    culprits = [each for each in culprits if each.kind != "code" or each.frame or each.by_kernels]
    if not culprits and not sampled:
        return slowdown
    causes, advice = tuple(map(_cause, culprits)), slowdown.advice
    if culprits and sum(each.share for each in culprits if each.kind == culprits[0].kind) >= 0.5:
        advice = sentences.advice_for(slowdown, culprits[0])
    message = f"{slowdown.message} {sentences.why_text(causes, too_few=too_few)}"
    return dataclasses.replace(slowdown, causes=causes, message=message, advice=advice)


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


def _data_loading(evidence: Evidence, activity: Activity) -> DataLoading | None:
    """A loader that is slow on every rank makes none of them late."""
    if evidence.all_work is None or evidence.all_work.is_empty():
        return None
    found = []
    for spans in evidence.all_work.partition_by("process_index"):
        if not activity.knows_of(spans):
            return None
        probes, resolution_s = activity.probe(spans)
        loading = probes.filter(kind="data").with_columns(factor=1.0, wait=0.0, gpu_busy=0.0)
        time_s = float(loading["length_s"].sum()) / evidence.steps
        if time_s < max(LEAST_SHARE * evidence.step_s, _LEAST_LOADING_S):
            return None
        found.append((time_s, loading, resolution_s))
    time_s, loading, resolution_s = min(found, key=lambda each: each[0])
    culprits = find_culprits(split_by_state(loading), activity.stacks, resolution_s)
    culprit = culprits[0] if culprits and culprits[0].share >= 0.5 else Culprit("data", 1, None)
    return DataLoading(
        time_s=time_s,
        share=time_s / evidence.step_s,
        site=culprit.frame and culprit.frame.site,
        function=culprit.frame and culprit.frame.function,
        message=sentences.loading_text(time_s, culprit),
        advice=sentences.LOADER_ADVICE,
    )
