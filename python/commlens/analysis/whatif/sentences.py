"""Says what a slowdown is, and what to do about it."""

from typing import NamedTuple

import numpy as np

from commlens.analysis.whatif.findings import Slowdown
from commlens.analysis.whatif.links import SlowLane
from commlens.analysis.whatif.suspects import Suspect
from commlens.analysis.whatif.transfers import Waste
from commlens.analysis.whatif.uneven_work import HeavyStage
from commlens.wording import (
    hosts_text,
    numbers_text,
    plural,
    ranks_text,
    runs_text,
    size_text,
    time_text,
)

_STEADY_SHARE, _WHOLE_SHARE, _LISTED_STEPS = 0.75, 0.9, 5


class Context(NamedTuple):
    op: str  # with its purpose and its line
    judged: list[int]  # the steps; empty if the job has none
    whole_hosts: bool  # the ranks are all that their hosts have, and there are other hosts
    hosts: int  # of the job
    partial: bool  # ranks without a record may be slow too
    size_bytes: int | None  # of the slowdown's op


def describe(slowdown: Slowdown, suspect: Suspect, context: Context) -> tuple[str, str]:
    """The message and the advice."""
    what, advice = _KINDS[slowdown.kind](slowdown, suspect, context)
    cost = time_text(max(slowdown.cost_s, slowdown.cost_once_others_mended_s))
    hidden = slowdown.cost_s < slowdown.cost_once_others_mended_s / 2
    cost = cost if hidden else time_text(slowdown.cost_s)
    bound = "up to " if context.partial or slowdown.kind == "communication" else ""
    unit = "a step" if context.judged else "in all"
    if len(context.judged) == 1:
        unit = "of that step"
    elif context.judged and len(slowdown.steps) < len(context.judged):
        unit = "a step on average"
    ending = " once the rest is mended" if hidden else ""
    return f"{what}, which costs {bound}{cost} {unit}{ending}.", advice


def _who(slowdown: Slowdown, context: Context) -> str:
    whole = f" (all of {hosts_text(slowdown.hosts)})" if context.whole_hosts else ""
    return ranks_text(slowdown.ranks) + whole


def _on_hosts(slowdown: Slowdown, context: Context) -> str:
    is_news = context.hosts > 1 and slowdown.hosts and not context.whole_hosts
    return f" on {hosts_text(slowdown.hosts)}" if is_news else ""


def _when(slowdown: Slowdown, context: Context) -> str:
    steps, judged = list(slowdown.steps), context.judged
    if len(steps) == len(judged) != 1 or not steps:
        return ""
    # A steady delay now and then falls under its floor.
    span = [step for step in judged if steps[0] <= step <= steps[-1]]
    if len(steps) < _STEADY_SHARE * len(span):
        if len(steps) <= _LISTED_STEPS:
            return f" in {numbers_text('step', steps)}"
        return f" in {len(steps):,} of {len(judged):,} steps"
    if len(span) >= _WHOLE_SHARE * len(judged) and len(steps) > 1:
        return " in most steps"
    if steps[-1] == judged[-1] and len(steps) > 1:
        return f" from step {steps[0]} on"
    return f" in {runs_text('step', [range(steps[0], steps[-1] + 1)])}"


def _rank(slowdown: Slowdown, suspect: Suspect, context: Context) -> tuple[str, str]:
    assert suspect.excess_s is not None
    one, excess_s = len(slowdown.ranks) == 1, suspect.excess_s[suspect.excess_s != 0]
    amount = f"{time_text(excess_s.sum() / len(slowdown.ranks))} more work in all"
    if context.judged:
        amount = f"{time_text(excess_s.mean())} more work{' a step' * (len(slowdown.steps) > 1)}"
    its, it_runs = ("its", "it runs") if one else ("their", "they run")
    advice = f"Compare {its} input, {its} device and the code that only {it_runs} with the others'."
    if context.whole_hosts:
        advice = "Check that host's devices, cooling and other processes, or run without it."
    return (
        f"R{_who(slowdown, context)[1:]} hold{'s' * one} the job up{_when(slowdown, context)}: "
        f"{amount}{_on_hosts(slowdown, context)}, before {context.op}",
        advice,
    )


def _stage(slowdown: Slowdown, suspect: Suspect, context: Context) -> tuple[str, str]:
    heavy: HeavyStage = suspect.detail
    times = f"{heavy.ratio:.2g} times" if heavy.ratio < 10 else "over ten times"
    who = _who(slowdown, context)
    if not heavy.stages or not heavy.last_stage:
        verb = (
            "runs other ops than the rest, and has"
            if len(slowdown.ranks) == 1
            else "run other ops than the rest, and have"
        )
        return f"R{who[1:]} {verb} {times} their work", "Share the work out more evenly."
    name, where = f"Pipeline {numbers_text('stage', heavy.stages)}", "the other"
    if heavy.stages == (heavy.last_stage,):
        name, where = "The last pipeline stage", "earlier"
    elif heavy.stages == (0,):
        name, where = "The first pipeline stage", "later"
    verb, it = ("has", "it") if len(heavy.stages) == 1 else ("have", "them")
    advice = f"Move layers from {it} to {where} stages"
    if len(slowdown.ranks) == 1 or (context.whole_hosts and len(slowdown.hosts) == 1):
        advice += ", unless it is its device or its input that is slow"
    return f"{name} ({who}) {verb} {times} the work of the others", f"{advice}."


def _imbalance(slowdown: Slowdown, suspect: Suspect, context: Context) -> tuple[str, str]:
    return (
        f"A different rank is last each time: like ranks' work before {context.op} differs by "
        f"{suspect.detail:.0%} on average",
        "Give the ranks equal work in each step: pack sequences, or group them by length.",
    )


def _pause(slowdown: Slowdown, suspect: Suspect, context: Context) -> tuple[str, str]:
    assert suspect.excess_s is not None
    length = time_text(float(np.median(suspect.excess_s[suspect.excess_s > 0])))
    steps = f"{len(slowdown.steps):,} of {plural(len(context.judged), 'step')}"
    if not slowdown.ranks:
        return (
            f"Pauses of about {length} move from rank to rank, before {context.op} in {steps}",
            "If they are garbage collections, call gc.disable(), and gc.collect() on all ranks in "
            "the same step.",
        )
    if len(slowdown.steps) <= _LISTED_STEPS:
        steps = numbers_text("step", slowdown.steps)
    return (
        f"R{_who(slowdown, context)[1:]} pause{'s' * (len(slowdown.ranks) == 1)} for {length}"
        f"{_on_hosts(slowdown, context)} before {context.op} in {steps}",
        "If that is logging or a checkpoint, do it less often or in the background.",
    )


def _link(slowdown: Slowdown, suspect: Suspect, context: Context) -> tuple[str, str]:
    lane: SlowLane = suspect.detail[0]
    only_lane = len(suspect.detail) == 1 and len(lane.columns) == len(slowdown.ranks)
    where = f"{'between' if only_lane else 'to and from'} {_who(slowdown, context)}"
    where += _on_hosts(slowdown, context)
    return (
        f"{slowdown.op} of {size_text(context.size_bytes)} is slow {where} ({slowdown.group})"
        f"{_when(slowdown, context)}: its transfer takes {time_text(lane.transfer_s)}, and "
        f"{time_text(lane.like_s)} elsewhere",
        "Check the links there; `commlens bench --pairs` measures them without the job.",
    )


def _communication(slowdown: Slowdown, suspect: Suspect, context: Context) -> tuple[str, str]:
    waste: Waste = suspect.detail
    if waste.mend == "drop":
        return (
            f"The same buckets are reduced {waste.ops:.0f} times a step, by {context.op}",
            "Run all microbatches but the last under DDP's no_sync().",
        )
    if waste.mend == "fuse":
        return (
            f"{waste.ops:,.0f} small ops a step follow each other, most of them {context.op}",
            "Put their tensors into one, and make one call.",
        )
    size = f" of {size_text(context.size_bytes)}" if context.size_bytes else ""
    advice = "Move fewer bytes."
    if waste.mend == "hide":
        advice = (
            "Launch it earlier, or with async_op=True, and wait only where its result is needed."
        )
    if waste.buckets:
        advice = "Accumulate more batches under no_sync(), or compress gradients with a comm hook."
    if context.hosts > 1:
        advice += " One slow host would look the same: `commlens bench --pairs` finds it."
    return (
        f"The step waits {time_text(waste.exposed_s)} for the transfer{size} in {context.op}",
        advice,
    )


_KINDS = {
    "rank": _rank,
    "stage": _stage,
    "imbalance": _imbalance,
    "pause": _pause,
    "link": _link,
    "communication": _communication,
}
