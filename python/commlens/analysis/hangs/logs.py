"""Adds to a diagnosis what ranks said of themselves in a log, and that no op's row can hold.

The timeouts go through the wait-for graph as any other ops do. But a log proves little, so every
finding is only suspected.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from commlens.analysis.hangs.findings import Check, Finding, advice_fields
from commlens.analysis.hangs.sentences import SIDES, subject
from commlens.analysis.hangs.set_up_calls import grouped
from commlens.tables.log import Log
from commlens.wording import ranks_text

NEXT_RUN = (
    "A log proves little. To get the stacks, the step and the rank at fault, record the next run: "
    "commlens run -o DIR -- COMMAND, and then commlens check DIR."
)


def with_log(check: Check, log: Log, warnings: Sequence[str]) -> Check:
    """Takes the diagnosis of the log's tables, and the warnings of its reader."""
    timed_out = {each.rank for each in log.timeouts}
    silent = set(range(log.world_size)) - timed_out - log.cut_off
    findings = [*_of_sizes(log)]
    for each in check.findings:
        if each.kind == "dead":
            findings += _of_errors(log, each)
        elif each.kind != "missing" or not log.size_error:  # Gloo's abort leaves no timeout
            findings.append(dataclasses.replace(each, **advice_fields(None)))
    if not log.size_is_stated:
        last = log.world_size - 1
        warnings = [
            *warnings,
            f"The log doesn't say how many ranks there were; any above {last} are silent",
        ]
    states = {"timed_out": timed_out, "cut_off": log.cut_off - timed_out, "silent": silent}
    return dataclasses.replace(
        check,
        findings=tuple(
            dataclasses.replace(each, suspected=True, state=None, last=(), ended_after=())
            for each in findings or [_without_timeouts(log, silent)]
        ),
        states={name: tuple(sorted(ranks)) for name, ranks in states.items() if ranks},
        events=len(log.timeouts),
        warnings=tuple(warnings),
        processes=(),
        advice=NEXT_RUN,
    )


def _finding(kind: str, ranks: Iterable[int], message: str, field: str | None = None) -> Finding:
    return Finding(kind, tuple(sorted(ranks)), f"{message[0].upper()}{message[1:]}.", field)


def _of_sizes(log: Log) -> Iterator[Finding]:
    if log.size_error:
        rank, sizes = log.size_error
        who = "a rank" if rank is None else f"rank {rank}"
        message = (
            f"ranks gave one op tensors of different sizes: {who} {sizes}. Gloo aborts the "
            "receiver, and the odd size may be the sender's"
        )
        yield _finding("mismatch", [] if rank is None else [rank], message, "shape")


def _of_errors(log: Log, dead: Finding) -> Iterator[Finding]:
    """Tells the ranks that crashed apart by their errors."""
    by_error = grouped(dead.ranks, lambda rank: log.errors[rank].partition(":")[0])
    for ranks in list(by_error.values())[:SIDES]:
        who, error = ranks_text(ranks).capitalize(), log.errors[ranks[0]].rstrip(".")
        message = f"{who} failed without a timeout: {error}."
        yield dataclasses.replace(dead, kind="failed", ranks=tuple(ranks), message=message)


def _without_timeouts(log: Log, silent: set[int]) -> Finding:
    if absent := sorted(log.named_absent):
        return _finding("missing", absent, f"{ranks_text(absent)} never reached a barrier")
    heard = log.cut_off | {each.rank for each in log.counts}
    if log.cut_off and (ranks := sorted(silent - heard)):
        message = f"{subject(ranks, 'is', 'are')} silent, while others lost their connection"
        return _finding("missing", ranks, message)
    return _finding(
        "failed", [], f"{ranks_text(sorted(heard))} heard of a failure that the log lacks"
    )
