"""Explains a log's timeouts, by the first of a few rules that its lines support."""

import dataclasses
from collections.abc import Iterator, Sequence

from commlens.analysis.hangs.findings import Advice, Finding
from commlens.analysis.hangs.sentences import SIDES, op_text
from commlens.analysis.hangs.set_up_calls import grouped
from commlens.analysis.logs.findings import suspected, waiting_text, who
from commlens.analysis.logs.links import TEST_THE_NETWORK, find_broken_link
from commlens.analysis.logs.standings import Group, Standings
from commlens.tables.log import BATCH, Timeout
from commlens.wording import plural, ranks_text

# Which of an op's counts of elements, those in or those out, is the same on all ranks.
_SHARED_COUNT = {"all_reduce": 0, "broadcast": 0, "reduce": 0, "reduce_scatter": 0, "all_gather": 1}
_SEE_ITS_STACK = "Look at the last lines that it printed, or at `py-spy dump` while the job hangs."
_DUMPS = (
    "With TORCH_NCCL_DUMP_ON_TIMEOUT=1 and TORCH_FR_BUFFER_SIZE=2000, every live rank prints how "
    "far it had come, and writes a Flight Recorder dump that `commlens check` reads."
)
_GPU_TIMES = (
    "With TORCH_NCCL_ENABLE_TIMING=1, torch 2.14's lines also show which GPUs began the op."
)


def explain_timeouts(standings: Standings) -> list[Finding]:
    """The rules come in the order of how much their evidence proves."""
    if not standings.groups:
        return []
    for rule in (_mismatch, _late_rank, _late_gpu, find_broken_link):
        if findings := [each for group in standings.groups for each in rule(standings, group)]:
            return findings
    return [_absence(standings) or _stall(standings)]


def _mismatch(standings: Standings, group: Group) -> Iterator[Finding]:
    """Ranks disagree only if they have different ops at one number."""
    named = [each for each in group.first if each.op]
    field, sides = "op", grouped(named, lambda each: str(each.op))
    if len(sides) == 1 and (index := _SHARED_COUNT.get(str(group.op.op))) is not None:
        sized = [each for each in named if each.elements]
        field, sides = "shape", grouped(sized, lambda each: _size_text(each, index))
    if len(sides) < 2:
        return
    log, ordered = standings.log, sorted(sides.items(), key=lambda side: len(side[1]))
    places = [
        dataclasses.replace(standings.place_of(waits), value=value) for value, waits in ordered
    ]
    odd = [rank for place in places[:-1] for rank in place.ranks]
    # Those that agree must be most of the job, and not just most of those whose lines are there.
    size = log.world_size if group.is_world or not standings.is_whole else len(group.waits)
    is_clear = 2 * len(places[-1].ranks) > size and not log.has_gaps
    calls = "; ".join(
        f"{who(log, place.ranks)} had {place.value}" + (f" at {place.where}" if place.where else "")
        for place in places[:SIDES]
    )
    what = op_text(places[0], with_site=False)
    if field == "op":
        what = f"collective #{places[0].seq} on {places[0].group or 'an unknown group'}"
    yield suspected(
        "mismatch",
        f"ranks disagree on {what}: {calls}",
        Advice(
            "Ops are paired by their number, so one side took another branch, left an op out, or "
            "has tensors of another size. That may have happened some ops earlier.",
            "Make every rank launch the same collectives, in the same order and of the same size.",
        ),
        ranks=odd if is_clear else (),
        suspects=() if is_clear else [rank for place in places for rank in place.ranks],
        at=places[0],
        field=field,
        sides=tuple(places),
    )


def _size_text(wait: Timeout, index: int) -> str:
    return plural(wait.elements[index] if wait.elements else 0, "element")


def _late_rank(standings: Standings, group: Group) -> Iterator[Finding]:
    """Finds the ranks whose own counters show that they had not launched what others wait in."""
    late = (standings.idle & group.counts.keys()) - group.finished
    if not late:
        return
    log, place = standings.log, standings.place_of(group.first or _same_op(group))
    counts = {group.counts[rank].launched for rank in late}
    if group.first and len(counts) == 1 and min(counts) < (place.seq or 0):
        seen = f"had launched only {plural(min(counts), 'op')} of that group"
    else:
        seen = "had no op of that group pending"
    # The counters are of one group, so a late rank may be waiting in another for someone else.
    is_alone = len(standings.idle - group.finished) == 1 and standings.is_whole
    cause = "It was busy, stuck or on another path in the job's own code."
    if not is_alone:
        others = "each other or for " * (len(late) > 1)
        cause = (
            "A rank was busy, stuck or on another path in the job's own code. Those named may only "
            f"have been waiting in another group, for {others}a rank that the log doesn't show."
        )
    yield suspected(
        "missing",
        f"{waiting_text(log, place)}, and {who(log, late)} {seen}",
        Advice(cause, _SEE_ITS_STACK),
        ranks=late if is_alone else (),
        suspects=() if is_alone else late | standings.silent,
        at=place,
    )


def _late_gpu(standings: Standings, group: Group) -> Iterator[Finding]:
    """Finds the ranks that had launched an op which their GPU never began, while others' did."""
    started = {
        each.rank: number
        for each in group.first
        if each.rank in group.counts and (number := group.counts[each.rank].started)
    }
    late = {rank for rank, number in started.items() if number < (group.op.seq or 0)}
    # A stream that waits in an op of another group is late too.
    if late and len(late) < len(started) and len(standings.groups) == 1:
        log, place = standings.log, standings.place_of(group.first)
        is_alone = len(late) == 1 and standings.is_whole
        yield suspected(
            "stalled",
            f"{waiting_text(log, place)}, which the GPU of {who(log, late)} never began",
            Advice(
                "That GPU is stuck in earlier work: a kernel that never ends, or a hardware fault.",
                "Look for Xid errors in that host's `dmesg`.",
            ),
            ranks=late if is_alone else (),
            suspects=() if is_alone else late,
            at=place,
        )


def _absence(standings: Standings) -> Finding | None:
    """Some rank that the waits may need is not known to have come."""
    log, group = standings.log, _innermost(standings.groups)
    place, absent = standings.place_of(_same_op(group)), standings.silent | standings.idle
    if not absent and len(standings.waiting) > 1:
        return None
    seen = waiting_text(log, place)
    if not absent or not any(each.is_world for each in standings.groups):
        # Only where most ranks have spoken does a silent one stand out as a subgroup's member.
        absent = absent if len(absent) < len(standings.waiting) else set()
        member = "member of that group" if place.group and not group.is_world else "rank"
        message = f"{seen}, waiting for another {member}, which the log doesn't name"
        if standings.idle:
            message += f", while {who(log, standings.idle)} had no op of the default group pending"
    elif (
        len(absent) == 1
        and absent <= log.terminated
        and not log.has_gaps
        and all(each.fails_with_peers for each in log.timeouts)
    ):
        return suspected(
            "missing",
            f"{seen}, and {who(log, absent)} never came: it outlived them, until the launcher "
            "ended it",
            Advice("It was busy, stuck or on another path in the job's own code.", _SEE_ITS_STACK),
            ranks=absent,
            at=place,
        )
    else:
        which = "it may be the one" if len(absent) == 1 else "one of them may be the rank"
        message = (
            f"{seen}. The log has no timeout of {who(log, absent)}, so {which} that never came"
        )
    if ended := log.terminated & standings.silent:
        message += f". The launcher ended {who(log, ended)}, perhaps just short of a timeout"
    return suspected(
        "missing",
        message,
        Advice(
            "Either a rank never reached the op, or the network or a GPU failed. Silence doesn't "
            "tell which: a rank that waits is silent too if its output went elsewhere, or if it "
            "was ended before its own timeout.",
            "Give `commlens check` the logs of all hosts."
            + f" {_DUMPS}" * any(each.seq for each in log.timeouts),
        ),
        suspects=absent,
        at=place,
    )


def _stall(standings: Standings) -> Finding:
    """Every rank that the log knows of waits."""
    log, group = standings.log, _innermost(standings.groups)
    place = standings.place_of(_same_op(group))
    unknown = [] if log.size_is_stated else [f"a rank above {log.world_size - 1} never came"]
    spans_hosts = log.network.spans_hosts or len(set(log.hosts.values())) > 1
    link = (
        "a network link failed" if spans_hosts else "a link failed, on the network or between GPUs"
    )
    if len(standings.groups) == 1 and len(group.first) == len(group.waits):
        message = f"{waiting_text(log, place)}. Each had launched it alike, so none stands out"
        causes = [link, "one rank's GPU is stuck in earlier work", *unknown]
        is_network = spans_hosts and log.size_is_stated
    else:
        everyone = ranks_text(sorted(standings.waiting))
        message = f"{everyone} all wait, and the log doesn't show for whom"
        if any(each.op in (BATCH, "send", "recv") for each in log.timeouts):
            message += ". Each rank counts its own sends and recvs, so their numbers may differ"
        causes = [
            "the ranks launched their ops in different orders",
            link,
            "a GPU is stuck",
            *unknown,
        ]
        is_network = False
    has_numbers = any(each.seq for each in log.timeouts)
    fixes = [TEST_THE_NETWORK.replace("those hosts'", "the hosts'")]
    fixes += [_GPU_TIMES if len(standings.places) == 1 else _DUMPS] * has_numbers
    return suspected(
        "stalled",
        message,
        Advice(f"Either {'; or '.join(causes)}.", " ".join(fixes)),
        at=place,
        field="network" if is_network else None,
    )


def _innermost(groups: Sequence[Group]) -> Group:
    """The whole job waits for those that wait in a subgroup, so a subgroup's op says more."""
    return min(groups, key=lambda each: (not each.op.group, each.is_world, -len(each.waits)))


def _same_op(group: Group) -> list[Timeout]:
    op = group.op
    return group.first or [
        each for each in group.waits if each.seq == op.seq and each.op in (None, op.op)
    ]
