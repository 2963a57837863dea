"""A report for the terminal: the answer in a sentence, then the evidence."""

from collections.abc import Iterator, Sequence

from commlens.analysis.stats.breakdown import Share, Steps
from commlens.analysis.stats.caveats import ABOUT_FINDINGS
from commlens.analysis.stats.ops import OpRow
from commlens.analysis.stats.report import SCREEN_ROWS, Report
from commlens.analysis.whatif.findings import BudgetPart
from commlens.views.budget import OF_GROUPS, budget_lines
from commlens.views.diagnosis import finding_text
from commlens.views.job import sections_of, worlds_section
from commlens.views.text import (
    UPPER_BOUND_NOTE,
    columns_text,
    omitted_text,
    printable,
    timed_text,
    warning_lines,
)
from commlens.views.verdict import coverage, opening, remarks, slowdown_lines, what_if_lines
from commlens.wording import (
    group_text,
    numbers_text,
    plural,
    rate_text,
    share_text,
    size_text,
    time_text,
)

_WARNINGS = 8  # more would push the verdict off the screen
_NOTABLE_SHARE = 0.01  # of a step, since less would round to nothing
_OP_HEAD = [
    "op",
    "group",
    "dtype",
    "size",
    "count",
    "duration",
    "wait",
    "queue",
    "transfer",
    "busbw",
]
_SHARE_HEAD = ["ops", "bytes", "wait", "transfer", "blocked", "overlapped"]
_REASONS = {
    "failed": "failed",
    "pending": "unfinished",
    "untimed": "that were not timed",
    "unnumbered": "that can't be matched across ranks",
    "peers_missing": "whose peers are missing or unusable",
    "mismatched": "whose ranks ran different ops",
    "clock_unknown": "across clocks that can't be aligned",
    "end_seen_late": "whose end was only seen later",
}


def summary_lines(report: Report) -> Iterator[str]:
    yield _summary(report)
    yield from _step_lines(report.steps, report.budget)
    if report.hidden_share is not None:
        yield (
            f"Over the whole trace, {report.hidden_share:.0%} of the GPU's communication is hidden "
            "behind compute."
        )
    yield from _clock_lines(report)


def report_text(report: Report) -> str:
    parts = [finding_text(each, report.processes) for each in report.findings]
    parts += [each.text for each in [worlds_section(report)] if each]
    sections = [
        [coverage(report) or ""],
        [opening(report) or ""],
        [f"  {line}".rstrip() for line in budget_lines(report)],
        [*slowdown_lines(report.slowdowns), *what_if_lines(report)],
        [*remarks(report), *summary_lines(report)],
    ]
    parts += ["\n".join(map(printable, lines)) for lines in sections if any(lines)]
    parts += [each.text for each in sections_of(report)]
    if report.ops:
        parts.append(_ops_text(report) if report.by == "op" else _shares_text(report))
    if report.dropped and report.totals:
        parts.append(_totals_text(report))
    warnings = [each for each in report.warnings if not each.startswith(ABOUT_FINDINGS)]
    closing = warning_lines(warnings[:_WARNINGS])
    if len(warnings) > _WARNINGS:
        closing.append(omitted_text(len(warnings) - _WARNINGS, "warning"))
    if report.unused:
        reasons = ", ".join(f"{count:,} {_REASONS[why]}" for why, count in report.unused.items())
        closing.append(f"Events without a transfer time: {reasons}.")
    return "\n\n".join([*parts, "\n".join(closing)] if closing else parts)


def _summary(report: Report) -> str:
    ranks = plural(report.world_size, "rank")
    if len(report.ranks) < report.world_size:
        ranks = f"{len(report.ranks):,} of {ranks}"
    if not report.ops:
        return f"No communication was recorded on {ranks}."
    backends = " and ".join(sorted({row.backend for row in report.ops}))
    sentence = (
        f"{ranks} ran {plural(sum(row.count for row in report.ops), 'operation')} on {backends}"
    )
    if report.steps:
        noun = {"inferred": "inferred step", "optimizer": "optimizer step"}.get(report.steps.source)
        sentence += f", in {plural(report.steps.count, noun or 'step')}"
        if report.steps.mean_s is not None:
            sentence += f" of {time_text(report.steps.mean_s)}"
            sentence += f" (median {time_text(report.steps.median_s)}"
            sentence += " without idle time" * bool(report.idle_s)
            warmup = report.steps.warmup
            sentence += f", after {warmup:,} of warm-up)" if warmup else ")"
    return f"{sentence}."


def _step_lines(steps: Steps | None, budget: Sequence[BudgetPart]) -> Iterator[str]:
    if steps and steps.mean_s and (steps.between_s or 0) >= _NOTABLE_SHARE * steps.mean_s:
        yield (
            f"{time_text(steps.between_s)} of that lies between steps, as evaluation, logging and "
            f"checkpoints do: after {numbers_text('step', steps.between_after)}."
        )
    if steps is None or steps.blocked_s is None:
        return
    shares = {
        "waiting for other ranks": steps.wait_s,
        "in transfer": steps.transfer_s,
        "of compute alone": steps.idle_s,
    }
    known = ", ".join(f"{time_text(s)} {what}" for what, s in shares.items() if s is not None)
    if not budget:
        yield f"Per rank and step: {known}."
    overlapped = f"{time_text(steps.overlapped_s)} of" if (steps.overlapped_s or 0) > 1e-6 else "no"
    exposed = "about " * steps.estimated + time_text(steps.exposed_s)
    share = (
        f", or {share_text((steps.exposed_s or 0) / steps.mean_s)} of the step"
        if steps.mean_s
        else ""
    )
    yield f"Exposed communication is {exposed}{share}; {overlapped} communication overlaps compute."
    waits_s = sum(each.time_s for each in budget if each.part in (*OF_GROUPS, "bubble"))
    if budget and abs(waits_s - (steps.exposed_s or 0)) >= _NOTABLE_SHARE * (steps.mean_s or 0):
        yield (
            f"The budget's waits add up to {time_text(waits_s)}, since it counts the time in which "
            "a step is blocked, and not that in which an op is in flight."
        )


def _clock_lines(report: Report) -> Iterator[str]:
    if errors_s := [clock.error_s for clock in report.clocks if clock.error_s]:
        apart_s = max(abs(clock.offset_s or 0) for clock in report.clocks)
        error = time_text(max(errors_s))
        apart = f", up to {time_text(apart_s)} apart," if apart_s > max(errors_s) else ""
        yield f"The ranks' clocks{apart} were aligned to within {error}."


def _ops_text(report: Report) -> str:
    shown, rest = report.folded_ops[:SCREEN_ROWS], report.folded_ops[SCREEN_ROWS:]
    head, cells = _OP_HEAD, [_op_cells(row) for row in shown]
    overlaps = any(exposed_text(row) not in ("-", "100%") for row in shown)
    if overlaps:
        head = [*head, "exposed"]
        cells = [[*each, exposed_text(row)] for each, row in zip(cells, shown, strict=True)]
    if report.has_baseline:
        head = [*head, "of baseline"]
        cells = [
            [*each, share_text(row.baseline_share)] for each, row in zip(cells, shown, strict=True)
        ]
    lines = [columns_text(head, cells, left=3)]
    if rest:
        count = plural(sum(row.count for row in rest), "operation")
        lines.append(omitted_text(len(rest), "row", holding=count))
    if overlaps:
        lines.append(
            "exposed is the share of an op's time that neither compute nor an earlier op hid."
        )
    if any(row.upper_bound for row in shown):
        lines.append(UPPER_BOUND_NOTE)
    if any(row.raw_busbw_bytes_per_s and not row.busbw_bytes_per_s for row in shown):
        lines.append(">= marks a bandwidth over the whole duration, waiting included.")
    return "\n".join(lines)


def exposed_text(row: OpRow) -> str:
    known = row.exposed_s is not None and row.total_duration_s and not row.upper_bound
    return share_text((row.exposed_s or 0) / (row.total_duration_s or 1) if known else None)


def _totals_text(report: Report) -> str:
    cells = [
        [
            row.op,
            group_text(row.group, row.group_size),
            f"{row.count:,}",
            size_text(round(row.bytes)),
            *map(time_text, (row.duration_s, row.total_duration_s)),
        ]
        for row in report.totals[:SCREEN_ROWS]
    ]
    head = ["op", "group", "count", "bytes per rank", "duration", "in all"]
    lines = ["The whole run, with the events that are gone:", columns_text(head, cells, left=2)]
    if len(report.totals) > SCREEN_ROWS:
        lines.append(omitted_text(len(report.totals) - SCREEN_ROWS, "row"))
    return "\n".join(lines)


def _op_cells(row: OpRow) -> list[str]:
    sizes = dict.fromkeys(map(size_text, (row.min_bytes, row.bytes)))
    return [
        row.op,
        group_text(row.group, row.group_size),
        row.dtype or "-",
        " - ".join(sizes),
        f"{row.count:,}",
        timed_text(row.duration_s, upper_bound=row.upper_bound),
        *map(time_text, (row.wait_s, row.queue_s, row.transfer_s)),
        busbw_text(row),
    ]


def busbw_text(row: OpRow) -> str:
    if row.busbw_bytes_per_s is None and row.raw_busbw_bytes_per_s:
        return f">={rate_text(row.raw_busbw_bytes_per_s.p50)}"
    return rate_text(row.busbw_bytes_per_s.p50 if row.busbw_bytes_per_s else None)


def _shares_text(report: Report) -> str:
    rows, order = list(report.breakdown), "most blocked"
    if report.by == "step":
        chosen, order = sorted(rows, key=lambda row: -(row.step_s or 0)), "longest"
    elif report.by == "rank":  # the others wait for the one that is blocked least
        chosen = sorted(rows, key=lambda row: (row.per_step or row).blocked_s or 0)
        order = "least blocked"
    else:
        chosen = rows
    keys, timed = {row.key for row in chosen[:SCREEN_ROWS]}, report.by == "step"
    cells = [_share_cells(row, timed=timed) for row in rows if row.key in keys]
    lines = [columns_text([report.by, *["time"] * timed, *_SHARE_HEAD], cells, left=1)]
    if len(rows) > SCREEN_ROWS:
        lines.append(f"These are the {SCREEN_ROWS} {order} of {len(rows):,}; --json has all.")
    if any(row.per_step for row in rows):
        return "\n".join([*lines, "Figures are per rank and step, without start-up and warm-up."])
    return "\n".join([*lines, "Bytes and times are totals per rank."])


def _share_cells(row: Share, *, timed: bool) -> list[str]:
    key, own = "-" if row.key is None else str(row.key), row.per_step or row
    return [
        key if len(key) <= 40 else f"...{key[-37:]}",  # the end of a path says the most
        *[time_text(row.step_s)] * timed,
        f"{own.count:,.0f}" if own.count >= 100 else f"{own.count:.3g}",
        size_text(round(own.bytes)),
        *map(time_text, (own.wait_s, own.transfer_s, own.blocked_s, own.overlapped_s)),
    ]
