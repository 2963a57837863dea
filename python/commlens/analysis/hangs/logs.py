"""What can be told from a log alone. That is little, so every finding is only suspected."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from commlens.analysis.hangs.findings import SCHEMA, Check, Finding, Place
from commlens.analysis.hangs.sentences import op_text, subject
from commlens.tables.log import Log, Timeout
from commlens.tables.ops import OPS
from commlens.wording import plural, ranks_text

NEXT_RUN = (
    "A log proves little. To get the stacks, the step and the rank at fault, record the next run: "
    "commlens run -o DIR -- COMMAND, and then commlens check DIR."
)
_UNEVEN = ("all_to_all", "gather", "scatter", "coalesced")  # whose sizes may differ by rank
_LISTED = 4
_T = TypeVar("_T")


def check_log(log: Log, warnings: Sequence[str], stuck_after_s: float) -> Check:
    # A rank's later ops only time out because its first did.
    firsts = [own[0] for own in _grouped(log.timeouts, lambda each: each.rank)]
    waiting = {each.rank for each in firsts}
    behind = _behind(log, firsts)
    silent = set(range(log.world_size)) - waiting - log.cut_off - behind.keys()
    failed = {rank: error for rank, error in log.errors.items() if rank not in waiting}
    findings = [
        *_of_sizes(log),
        *_of_errors(failed, firsts),
        *_of_differences(firsts),
        *_of_laggards(behind, firsts),
    ]
    absent = (log.named_absent or silent) - failed.keys()
    if absent and not log.size_error and (firsts or not failed):
        findings += _of_silence(log, sorted(absent), firsts)
    findings = findings or [_of_all_waiting(log, firsts)]
    if not log.size_is_stated:
        last = log.world_size - 1
        warnings = [
            *warnings,
            f"The log doesn't say how many ranks there were; any above {last} are silent",
        ]
    states = {
        "timed_out": waiting,
        "cut_off": log.cut_off - waiting,
        "silent": silent | behind.keys(),
    }
    return Check(
        schema=SCHEMA,
        findings=tuple(findings),
        world_size=log.world_size,
        states={name: tuple(sorted(ranks)) for name, ranks in states.items() if ranks},
        events=len(log.timeouts),
        stuck_after_s=stuck_after_s,
        warnings=tuple(warnings),
        advice=NEXT_RUN,
    )


def _grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    groups: dict[Hashable, list[_T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _ranks(timeouts: Iterable[Timeout]) -> list[int]:
    return sorted(each.rank for each in timeouts)


def _place(timeouts: Sequence[Timeout], value: str | None = None) -> Place:
    first = timeouts[0]
    return Place(
        ranks=tuple(_ranks(timeouts)),
        op=first.op or "an op",
        group=first.label,
        seq=first.seq,
        peer=None,
        site=first.site,
        step=None,
        status="failed",
        age_s=first.waited_s,
        value=value,
        user_site=first.site,
        where=first.site and os.path.basename(first.site),
    )


def _places(timeouts: Iterable[Timeout]) -> tuple[Place, ...]:
    """The most ranks first."""
    alike = _grouped(timeouts, lambda each: (each.op, each.seq, each.label, each.site))
    return tuple(map(_place, sorted(alike, key=len, reverse=True)))


def _finding(
    kind: str,
    ranks: Sequence[int],
    message: str,
    timeouts: Sequence[Timeout],
    field: str | None = None,
    sides: tuple[Place, ...] = (),
) -> Finding:
    waits, at_fault = _places(timeouts), set(ranks)
    about = next(iter(sides or waits), None)
    names = ("op", "group", "seq", "site", "user_site")
    where: dict[str, Any] = {name: getattr(about, name, None) for name in names}
    return Finding(
        kind,
        tuple(ranks),
        f"{message[0].upper()}{message[1:]}.",
        field,
        waiting=tuple(rank for rank in _ranks(timeouts) if rank not in at_fault),
        suspected=True,
        **where,
        waited_s=max((each.waited_s for each in timeouts if each.waited_s), default=None),
        sides=sides,
        waits=waits,
    )


def _of_sizes(log: Log) -> Iterator[Finding]:
    if log.size_error:
        rank, sizes = log.size_error
        who = "a rank" if rank is None else f"rank {rank}"
        message = (
            f"ranks gave one op tensors of different sizes: {who} {sizes}. Gloo aborts the "
            "receiver, and the odd size may be the sender's"
        )
        yield _finding("mismatch", [] if rank is None else [rank], message, [], "shape")


def _of_errors(failed: dict[int, str], firsts: Sequence[Timeout]) -> Iterator[Finding]:
    for alike in _grouped(sorted(failed), lambda rank: failed[rank].partition(":")[0])[:_LISTED]:
        message = f"{ranks_text(alike)} failed without a timeout: {failed[alike[0]].rstrip('.')}"
        yield _finding("failed", alike, message, firsts)


def _of_differences(firsts: Sequence[Timeout]) -> Iterator[Finding]:
    """Within a group. Two ranks with the same place in theirs can't be in the same one."""
    collectives = [each for each in firsts if each.op not in (None, "send", "recv")]
    for members in _grouped(collectives, lambda each: each.group):
        places = [each.group_rank for each in members if each.group_rank is not None]
        if len(set(places)) < len(places):
            continue
        for field, value_of in _FIELDS.items():
            if len(sides := sorted(_grouped(members, value_of), key=len)) > 1:
                yield _of_difference(field, sides, firsts)
                break


def _elements(timeout: Timeout) -> str | None:
    if timeout.elements is None or timeout.op in _UNEVEN or timeout.op not in OPS:
        return None
    return f"{timeout.op} of {plural(timeout.elements[0], 'element')}"


_FIELDS: dict[str, Callable[[Timeout], str | None]] = {
    "count": lambda each: None if each.seq is None else f"{each.op} #{each.seq}",
    "op": lambda each: each.op,
    "shape": _elements,
}


def _of_difference(field: str, sides: list[list[Timeout]], firsts: Sequence[Timeout]) -> Finding:
    """Takes the smallest side first."""
    if field == "count" and len({side[0].seq for side in sides}) == 1:
        field = "op"
    tied = len(sides[-1]) == len(sides[-2])
    at_fault = _ranks(each for side in (sides if tied else sides[:-1]) for each in side)
    places = tuple(_place(side, _FIELDS[field](side[0])) for side in sides)
    listed = "; ".join(f"{ranks_text(each.ranks)} in {each.value}" for each in places[-_LISTED:])
    who = subject(at_fault, "disagree") if tied else subject(at_fault, "differs", "differ")
    where = f" on {places[0].group}" if places[0].group else ""
    number = f" at collective #{places[0].seq}" if field != "count" and places[0].seq else ""
    return _finding("mismatch", at_fault, f"{who}{number}{where}: {listed}", firsts, field, places)


def _behind(log: Log, firsts: Sequence[Timeout]) -> dict[int, tuple[int, Timeout]]:
    """Ranks that say they never launched what others timed out in: with their count, and that."""
    wanted = {each.group: each for each in firsts if each.group and each.op not in ("send", "recv")}
    waiting = {each.rank for each in firsts}
    return {
        each.rank: (each.launched, wanted[each.group])
        for each in log.counts
        if each.group in wanted and each.rank not in waiting
        if each.launched < (wanted[each.group].seq or 0)
    }


def _of_laggards(
    behind: dict[int, tuple[int, Timeout]], firsts: Sequence[Timeout]
) -> Iterator[Finding]:
    for ranks in _grouped(sorted(behind), behind.__getitem__)[:_LISTED]:
        launched, wanted = behind[ranks[0]]
        message = (
            f"{ranks_text(ranks)} had launched only {plural(launched, 'op')} there, and never came "
            f"to {op_text(_place([wanted]))}"
        )
        yield _finding("missing", ranks, message, firsts)


def _of_silence(log: Log, ranks: list[int], firsts: Sequence[Timeout]) -> Iterator[Finding]:
    if log.named_absent:
        yield _finding("missing", ranks, f"{ranks_text(ranks)} never came to a barrier", firsts)
        return
    # A rank that only tells how far it came, on another's signal, was in the op as well.
    wanted = {each.group: each.seq or 0 for each in firsts}
    inside = {c.rank for c in log.counts if c.finished < wanted.get(c.group, 0) <= c.launched}
    if ranks := [rank for rank in ranks if rank not in inside]:
        effect = "others lost their connection"
        if firsts:
            effect = (
                f"{ranks_text((place := _places(firsts)[0]).ranks)} timed out in {op_text(place)}"
            )
        silent = subject(ranks, "is", "are")
        yield _finding("missing", ranks, f"{silent} silent, while {effect}", firsts)


def _of_all_waiting(log: Log, firsts: Sequence[Timeout]) -> Finding:
    places = _places(firsts)
    if not places:
        ranks = sorted(log.cut_off | {each.rank for each in log.counts})
        return _finding(
            "failed", ranks, f"{ranks_text(ranks)} heard of a failure that the log lacks", []
        )
    if len(places) == 1:
        doubt = "" if log.size_is_stated else ", unless a higher rank never came"
        message = (
            f"every rank in the log timed out in {op_text(places[0])}, which points to the network "
            f"or a GPU{doubt}"
        )
        return _finding("stalled", places[0].ranks, message, firsts)
    few = [each for each in places if len(each.ranks) < len(places[0].ranks)] or places
    ranks = sorted(rank for each in few for rank in each.ranks)
    listed = "; ".join(f"{ranks_text(each.ranks)} in {op_text(each)}" for each in places[:_LISTED])
    return _finding("deadlock", ranks, f"ranks timed out in different ops: {listed}", firsts)
