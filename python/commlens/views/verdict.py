"""A report's findings as sentences, the most important first."""

import itertools
import os
from collections.abc import Iterator

from commlens.analysis.report.building import Report
from commlens.analysis.report.stragglers import Straggler
from commlens.wording import numbers_text, plural, ranks_text, size_text, time_text

_LISTED = 3


def findings(report: Report) -> Iterator[str]:
    if _takes_turns(report):
        delays_s = sorted(step.delay_s for step in report.slow_steps)
        turns = ", ".join(f"rank {step.rank} in step {step.step}" for step in report.slow_steps[:4])
        yield (
            f"A different rank holds the job up from step to step, by about "
            f"{time_text(delays_s[len(delays_s) // 2])}, in {len(delays_s):,} of "
            f"{plural(report.judged_steps, 'step')}: {turns}, ..."
        )
    elif report.stragglers:
        yield from (_straggler_text(report, straggler) for straggler in report.stragglers[:_LISTED])
        if rest := report.stragglers[_LISTED:]:
            yield f"Also late: {ranks_text(sorted(straggler.rank for straggler in rest))}."
        if expected_s := report.stragglers[0].expected_step_s:
            rank = report.stragglers[0].rank
            yield f"Without rank {rank}'s delay a step would take about {time_text(expected_s)}."
    elif report.judged_steps and len(report.ranks) == report.world_size:
        yield "No rank is late." if report.slow_groups else "No rank holds the job up."

    for slow in report.slow_groups[:_LISTED]:
        yield (
            f"{slow.op} of {size_text(slow.bytes)} is slow between {ranks_text(slow.ranks)} "
            f"({slow.group}): its transfer takes {time_text(slow.transfer_s)}, and "
            f"{time_text(slow.others_transfer_s)} in like groups."
        )
    for uneven in report.imbalances[:1]:
        times = (
            f", {uneven.received_bytes / uneven.others_bytes:,.3g} times"
            if uneven.others_bytes
            else ""
        )
        yield (
            f"all_to_all on {uneven.group} is uneven: rank {uneven.rank} receives "
            f"{size_text(uneven.received_bytes)}{times or ', against'} the others' "
            f"{size_text(uneven.others_bytes)}."
        )


def _takes_turns(report: Report) -> bool:
    steps = report.slow_steps
    changes = sum(one.rank != other.rank for one, other in itertools.pairwise(steps))
    steady = any(len(each.steps) > 0.6 * report.judged_steps for each in report.stragglers)
    return len(steps) >= max(report.judged_steps / 2, 4) and changes > len(steps) / 2 and not steady


def _straggler_text(report: Report, straggler: Straggler) -> str:
    about = "about " if straggler.estimated else ""
    line = f" at {os.path.basename(straggler.site)}" if straggler.site else ""
    opening, before = f"Rank {straggler.rank} holds the job up:", f"before {straggler.op}{line}"
    if not straggler.steps or not report.steps:
        return f"{opening} {about}{time_text(straggler.delay_s)} in all, {before}."
    each = about + time_text(straggler.delay_s / len(straggler.steps))
    slow, count = len(straggler.steps), max(report.steps.count, len(straggler.steps))
    if slow >= 0.8 * report.judged_steps:
        step = time_text(report.steps.mean_s)
        return f"{opening} {each} of each {step} step, {before} ({slow:,} of {count:,} steps)."
    return f"{opening} {each} a step in {numbers_text('step', straggler.steps)}, {before}."
