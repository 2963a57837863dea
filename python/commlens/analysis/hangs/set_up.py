"""Finds what holds ranks up in init_process_group, new_group and destroy_process_group."""

import dataclasses

from commlens.analysis.hangs.findings import Finding, advice_fields
from commlens.analysis.hangs.job import Job, is_timeout
from commlens.analysis.hangs.sentences import error_text, op_text, subject
from commlens.analysis.hangs.set_up_calls import ADVICE, SetUpCalls, grouped
from commlens.analysis.hangs.set_up_mismatches import of_members, of_world
from commlens.record.set_up import DESTROY, INIT, NEW_GROUP, SetUpCall
from commlens.tables.process import ProcessState
from commlens.wording import ranks_text

# Groups that were made wrongly fail at their first op, which a job reaches within a minute. Trouble
# that comes later is a finding of its own.
_SOON_S = 60


def with_set_up(
    job: Job, stuck_after_s: float, findings: list[Finding], ran_ahead: set[int]
) -> list[Finding]:
    """Takes the findings about ops, and drops those that only follow from the set-up.

    The hosts that `ran_ahead` of a blocked GPU hang there, wherever they have got to since.
    """
    set_up = SetUpCalls(job, stuck_after_s)
    if world := next(of_world(set_up), None):
        return [world]
    if found := of_members(set_up):
        members, made_s = found
        last_s = max(
            (job.time_s(rank, row.launch_ns) for rank, row in job.last_rows.items()), default=made_s
        )
        return [members, *findings] if last_s - made_s > _SOON_S else [members]
    last = set_up.last
    held = [rank for rank in set_up.held if rank not in ran_ahead]
    for ranks in grouped(held, lambda rank: (last[rank].op, last[rank].member_runs)).values():
        findings = _explain(set_up, ranks, findings)
    return findings


def _has_reached(set_up: SetUpCalls, rank: int, call: SetUpCall) -> bool:
    process, last = set_up.job.processes.get(rank), set_up.last.get(rank)
    if process is None or call.op == INIT:
        return process is not None
    if call.op == NEW_GROUP and call.place:
        return (
            last is not None and last.place == call.place
        ) or call.place in process.set_up.groups
    same = last is not None and (last.op, last.member_runs) == (call.op, call.member_runs)
    return same or (call.op == DESTROY and process.state is ProcessState.EXITED)


def _explain(set_up: SetUpCalls, held: list[int], findings: list[Finding]) -> list[Finding]:
    """Takes ranks that are held up in one call."""
    call, ours = set_up.last[held[0]], set(held)
    absent = [rank for rank in call.members if not _has_reached(set_up, rank, call)]
    # Their deaths, and the ops that they have left behind, are not what is wrong.
    findings = [
        each
        for each in findings
        if not (each.kind == "dead" and ours & set(each.ranks))
        and not (each.kind == "missing" and absent and each.waiting and ours >= set(each.waiting))
    ]
    against = [each for each in findings if each.kind == "missing" and ours & set(each.ranks)]
    if against and call.op == DESTROY:
        return findings
    if against and absent:
        return [
            _only_some(set_up, held, against[0]),
            *(each for each in findings if each not in against),
        ]
    for index, each in enumerate(findings):
        if {*each.ranks, *each.waiting} & set(absent) or each.kind == "dead":
            waiting = tuple(sorted({*each.waiting, *held} - set(each.ranks)))
            waits = (*each.waits, *set_up.waits(held))
            held_up = tuple(sorted({*each.held_up, *held}))
            return [
                *findings[:index],
                dataclasses.replace(each, waiting=waiting, waits=waits, held_up=held_up),
                *findings[index + 1 :],
            ]
    return [_of_wait(set_up, held, absent), *findings]


def _only_some(set_up: SetUpCalls, held: list[int], others: Finding) -> Finding:
    about = set_up.place(held, value="1")
    message = (
        f"{subject(held, 'is', 'are')} in {op_text(about)}, which "
        f"{ranks_text(others.waiting)} did not call before {op_text(others.waits[0])}"
    )
    sides = about, *(dataclasses.replace(each, value="0") for each in others.waits)
    fields = {"field": "count", "sides": sides, **advice_fields(ADVICE["members"])}
    finding = set_up.finding("mismatch", [*held, *others.waiting], about, message, held, **fields)
    held_up = tuple(sorted({*held, *others.held_up}))
    return dataclasses.replace(finding, waits=(*finding.waits, *others.waits), held_up=held_up)


def _of_wait(set_up: SetUpCalls, held: list[int], absent: list[int]) -> Finding:
    job, calls, about = set_up.job, set_up.last, set_up.place(held)
    call = calls[held[0]]
    refused = [rank for rank in held if calls[rank].error and not is_timeout(calls[rank].error)]
    if refused:
        first = min(refused, key=lambda rank: job.time_s(rank, calls[rank].end_ns or 0))
        about = set_up.place([first])
        message = f"on rank {first}, {op_text(about)} failed: {error_text(calls[first].error)}"
        return set_up.finding("failed", [first], about, message, held)
    is_open = not any(job.has_ended(rank) or calls[rank].error for rank in held)
    where = op_text(about)
    if call.op == INIT:
        where += f", for a world of {call.world_size:,}"
        where += f" at {call.address}" if call.address else ""
    if absent:
        verb = (
            subject(absent, "has not reached", "have not reached")
            if is_open
            else f"{ranks_text(absent)} never reached"
        )
        message = f"{verb} {where}, which {subject(held, 'is', 'are')} in"
        advice = advice_fields(ADVICE.get(call.op))
        return set_up.finding("missing", absent, about, message, held, suspected=is_open, **advice)
    addresses = grouped(held, lambda rank: calls[rank].address or "no address")
    if len(addresses) > 1:
        sides = sorted(
            (set_up.place(ranks, value=value) for value, ranks in addresses.items()),
            key=lambda each: len(each.ranks),
        )
        finding = set_up.mismatch("address", sides, "ranks disagree on where to meet in", held)
        return dataclasses.replace(finding, suspected=True)  # a host can have two names
    message = f"all ranks have reached {where}, but it does not end on {ranks_text(held)}"
    return set_up.finding("stalled", held, about, message, held, suspected=is_open)
