"""Says why some compute was slow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from commlens.analysis.causes import sentences
from commlens.analysis.causes.attribution import CauseKind, Culprit, find_culprits
from commlens.analysis.causes.excess import IS_HELPED, excess_of, split_by_state
from commlens.analysis.causes.probes import UNSAMPLED, Activity
from commlens.analysis.causes.spans import Spans
from commlens.record.stacks import Stack

LEAST_SAMPLES = 10  # in the excess; at fewer, each is more than the least share
_WAITS_FOR_A_THREAD = ("threading.py", "queue.py", "concurrent/")


@dataclass(frozen=True)
class Cause:
    """What ranks were doing in some of the time that they lost."""

    cause: CauseKind
    share: float
    site: str | None = None
    function: str | None = None
    module: str | None = None
    thread: str | None = None  # unless it is the one that runs the steps
    stack: tuple[str, ...] = ()
    text: str = ""  # all that, as in "in the data loader, in decode (data.py:88)"


class Explanation(NamedTuple):
    """The causes of one slowdown. All are None where the input can't tell."""

    causes: tuple[Cause, ...] | None = None  # the largest first
    text: str | None = None
    # The kind of cause that accounts for half of the time, if one does. Where the stacks show
    # more, it is "worker_start" in place of "data", and "gil" in place of "code".
    main_kind: str | None = None


def explain(spans: Spans, activity: Activity) -> Explanation:
    """Without enough samples, the ranges and the GPU's times may still tell."""
    if spans.is_empty() or not activity.knows_of(spans):
        return Explanation()
    probes, resolution_s = activity.probe(spans)
    sampled = all(map(activity.is_sampled, spans["process_index"].unique()))
    excess = excess_of(probes if sampled else _unsampled(probes), sampled=sampled)
    too_few = sampled and excess["excess_s"].sum() < LEAST_SAMPLES * resolution_s
    if too_few:
        excess = excess_of(_unsampled(probes), sampled=False)
    culprits = find_culprits(excess, activity.stacks, resolution_s)
    if activity.has_kernels:
        culprits = [each._replace(by_kernels=True) for each in culprits]
    culprits = [each for each in culprits if each.kind != "code" or each.frame or each.by_kernels]
    if not culprits and not sampled:
        return Explanation()
    causes = tuple(map(_cause, culprits))
    kind = _main_kind(culprits, probes.filter("slow"), activity)
    return Explanation(causes, sentences.why_text(culprits, kind, too_few=too_few), kind)


def explain_loading(spans: Spans, activity: Activity) -> Explanation:
    """For the time that ranks spend in their loaders, which has nothing to be compared with."""
    probes, resolution_s = activity.probe(spans)
    loading = probes.filter(kind="data").with_columns(factor=1.0, wait=0.0, gpu_busy=0.0)
    culprits = find_culprits(split_by_state(loading), activity.stacks, resolution_s)
    culprit = culprits[0] if culprits and culprits[0].share >= 0.5 else Culprit("data", 1, None)
    text = sentences.why_text([culprit], "data", too_few=False) if culprit.frame else None
    return Explanation((_cause(culprit),), text, "data")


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


def _main_kind(culprits: Sequence[Culprit], slow: pl.DataFrame, activity: Activity) -> str | None:
    if not culprits or sum(each.share for each in culprits if each.kind == culprits[0].kind) < 0.5:
        return None

    def is_most(probes: pl.DataFrame, of_time: pl.Expr) -> bool:
        length_s = pl.col("length_s")
        return bool(probes.select(2 * length_s.filter(of_time).sum() > length_s.sum()).item())

    kind, thread = culprits[0].kind, culprits[0].thread
    # Most of a worker's start is a plain wait for its first batch, so one sample marks its unit.
    if kind == "data" and is_most(slow, activity.is_in(_replaces_workers).any().over("unit")):
        return "worker_start"
    if thread and not is_most(slow.filter(IS_HELPED), activity.is_in(_waits_for_a_thread)):
        return "gil"
    return kind


def _replaces_workers(stack: Stack) -> bool:
    """With persistent_workers=True, an epoch neither starts a process nor stops one."""
    in_loader = any("dataloader.py" in frame.short_file for frame in stack.frames)
    return in_loader and any(
        frame.function == "_shutdown_workers"
        or (frame.short_file, frame.function) == ("multiprocessing/process.py", "start")
        for frame in stack.frames
    )


def _waits_for_a_thread(stack: Stack) -> bool:
    return stack.frames[0].short_file.startswith(_WAITS_FOR_A_THREAD)
