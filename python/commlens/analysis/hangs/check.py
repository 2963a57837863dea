"""Diagnoses a job: finds the causes of its hangs, and gives each with its evidence."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator

from commlens.analysis.hangs import sentences
from commlens.analysis.hangs.absent import without_absent_ranks
from commlens.analysis.hangs.advice import advice_for
from commlens.analysis.hangs.causes import Cause, Causes
from commlens.analysis.hangs.exceptions import with_exception
from commlens.analysis.hangs.findings import SCHEMA, Check, Finding, Place, advice_fields
from commlens.analysis.hangs.hosts import about_records, across_hosts, faulty_hosts
from commlens.analysis.hangs.idle import waits_for_work
from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.hangs.mismatches import find_mismatches
from commlens.analysis.hangs.order_mismatches import find_order_mismatches
from commlens.analysis.hangs.places import about_op, last_places, places_of
from commlens.analysis.hangs.set_up import with_set_up
from commlens.analysis.hangs.silent import find_silent_faults
from commlens.analysis.hangs.snapshots import within_evidence
from commlens.analysis.hangs.stacks import about_sampling, find_stacks
from commlens.analysis.hangs.unmatched import find_unmatched
from commlens.analysis.hangs.unseen import without_unseen_waiters
from commlens.analysis.hangs.waits import Actor, find_waits
from commlens.tables.process import ProcessState
from commlens.wording import plural, ranks_text

STUCK_AFTER_S = 10.0  # longer than a healthy op waits, and far shorter than NCCL's timeout
_MAX_FINDINGS = 100  # so that the JSON of a job with thousands of faulty ranks stays readable
# Of findings that begin at the same time, the kind that tends to cause the others comes first.
_ORDER = ("mismatch", "dead", "failed", "deadlock", "stalled", "missing")


def check_job(job: Job, stuck_after_s: float = STUCK_AFTER_S, *, stacks: bool = False) -> Check:
    """With `stacks`, it also says where every rank is."""
    tables = job.tables
    mismatches = find_mismatches(job)
    reorderings = list(find_order_mismatches(job))
    found = Causes(job, find_waits(job, stuck_after_s), mismatches, reorderings)
    causes = found.find()
    if not _explain_a_wait(causes) and _is_quiet(job, stuck_after_s):
        # A caller that polls for an op is never seen to be blocked.
        found = Causes(job, find_waits(job, stuck_after_s, polled=True), mismatches, reorderings)
        causes = found.find()
        causes += () if _explain_a_wait(causes) else found.of_stuck_gpus()

    idle = [cause for cause in causes if waits_for_work(job, cause)]
    causes = [cause for cause in causes if cause not in idle]
    causes = [without_unseen_waiters(job, cause) for cause in across_hosts(job, causes)]
    causes.sort(key=lambda cause: (cause.suspected, _began_s(job, cause), _ORDER.index(cause.kind)))
    warnings = [*tables.warnings, *_caveats(job, found)]
    if len(causes) > _MAX_FINDINGS:
        rest = sorted({rank for cause in causes[_MAX_FINDINGS:] for rank in cause.ranks})
        warnings.append(
            f"{plural(len(causes) - _MAX_FINDINGS, 'more finding')}, about {ranks_text(rest)}, "
            "are left out"
        )
    # A rank that is missing on one thread can be merely waiting on another.
    at_fault = {rank for cause in causes if cause.kind != "missing" for rank in cause.blamed}
    findings = [_finding(job, found, cause, at_fault) for cause in causes[:_MAX_FINDINGS]]
    findings = within_evidence(job, causes, findings)
    involved = {rank for each in findings for rank in (*each.ranks, *each.held_up)}
    ran_ahead = {actor.rank for actor in found.waits if actor.is_stream} & involved
    findings = with_set_up(job, stuck_after_s, findings, ran_ahead)
    findings = [with_exception(job, finding) for finding in findings]
    if findings:
        at_fault = {rank for finding in findings for rank in finding.ranks}
        at_fault |= {rank for cause in causes[_MAX_FINDINGS:] for rank in cause.ranks}
        ended = sorted(r for r in job.processes.keys() - at_fault if job.has_crashed(r))
        findings[0] = dataclasses.replace(findings[0], ended_after=tuple(ended))
    idle_s = _idle_s(job, stuck_after_s)
    findings = (
        findings
        or [*_unmatched(job)]
        or [with_exception(job, each) for each in _stuck(job, idle_s, stuck_after_s)]
    )
    idle_ranks = {rank for cause in idle for rank in cause.ranks}
    idle_ranks |= {
        rank for rank, each in job.processes.items() if each.is_idle and not job.has_ended(rank)
    }
    show_all = stacks or (idle_s is not None and not findings)
    if findings or show_all:
        warnings += about_sampling(tables)
    findings += sorted(find_silent_faults(job), key=lambda finding: finding.suspected)
    del findings[_MAX_FINDINGS:]
    states = defaultdict(list)
    for process in tables.processes:
        states[process.state.value].append(process.rank)
    return Check(
        schema=SCHEMA,
        findings=tuple(_located(job, each) for each in without_absent_ranks(job, findings)),
        world_size=tables.world_size,
        states={state: tuple(ranks) for state, ranks in states.items()},
        events=len(job.events) + tables.left_out,
        stuck_after_s=stuck_after_s,
        warnings=tuple(warnings),
        processes=tables.rank_processes(),
        idle_s=idle_s,
        stacks=find_stacks(job, sorted(job.processes)) if show_all else None,
        unseen=job.tables.unseen_ways(job.processes.values()),
        idle_ranks=tuple(sorted(idle_ranks)),
    )


def _explain_a_wait(causes: list[Cause]) -> bool:
    return any((cause.kind != "dead" and cause.nodes) or cause.pending for cause in causes)


def _located(job: Job, finding: Finding) -> Finding:
    return dataclasses.replace(
        finding,
        hosts=tuple(job.hosts_of(finding.ranks)),
        stacks=find_stacks(job, (*finding.ranks, *finding.may_wait_unseen)),
    )


def _idle_s(job: Job, stuck_after_s: float) -> float | None:
    """How long the ranks that still run have launched no op, if that is long."""
    running = [
        rank
        for rank in job.processes
        if job.state(rank) in (ProcessState.RUNNING, ProcessState.STOPPED)
    ]
    idle_s = min(
        (0 if job.is_hidden(rank) else job.idle_s(rank) or 0 for rank in running), default=0
    )
    return idle_s if idle_s >= stuck_after_s else None


def _stuck(job: Job, idle_s: float | None, stuck_after_s: float) -> Iterator[Finding]:
    """Nobody waits for a rank that hangs after its last op."""
    exited = [rank for rank in job.processes if job.state(rank) is ProcessState.EXITED]
    ranks = [rank for rank in sorted(job.processes) if not job.has_ended(rank)]
    if idle_s is None or not exited or job.processes[ranks[0]].sampling is None:
        return
    if min(map(job.end_s, ranks)) - max(map(job.end_s, exited)) >= stuck_after_s:
        yield Finding(
            kind="stuck",
            ranks=tuple(ranks),
            message=sentences.describe_stuck(ranks, idle_s),
            suspected=True,
            state=job.state(ranks[0]),
            last=last_places(job, ranks),
            **about_op(job, job.last_rows.get(ranks[0])),
        )


def _is_quiet(job: Job, stuck_after_s: float) -> bool:
    return all(
        job.has_ended(rank)
        or (job.processes[rank].seen_ns or 2**63) - row.launch_ns >= stuck_after_s * 1e9
        for rank, row in job.last_rows.items()
    )


def _began_s(job: Job, cause: Cause) -> float:
    if cause.kind == "dead":
        return min(map(job.end_s, cause.ranks))
    return job.time_s(cause.row.rank, cause.row.launch_ns) if cause.row else 0


def _finding(job: Job, found: Causes, cause: Cause, at_fault: set[int]) -> Finding:
    blamed = cause.blamed
    graph, culprits = found.graph, {*blamed, *cause.may_wait_unseen}
    # The actors of a cycle wait themselves, and so do streams that nobody else waits for.
    waiters = graph.op_of if cause.pending or not cause.gpu_is_behind else found.waits
    own = [found.waits[node] for node in cause.nodes if isinstance(node, Actor) and node in waiters]
    held = [*graph.held_up_by(cause.nodes), *own]
    waiting = [
        w.actor for w in held if w.actor.rank not in at_fault and w.actor.rank not in culprits
    ]
    in_cycle = [wait.actor for wait in own if cause.cycle and wait.actor.rank in culprits]
    shown: dict[int, Actor] = {}
    for actor in (*cause.cycle, *in_cycle, *waiting):
        shown.setdefault(actor.rank, actor)

    def waited_in(actor: Actor) -> tuple[Row, float | None]:
        wait = found.waits[actor]
        return graph.op_of[actor].inside.get(actor.rank, wait.row), wait.age_s

    def with_blockers(place: Place) -> Place:
        pending_ops = {graph.op_of[shown[rank]] for rank in place.ranks}
        blockers = {actor.rank for pending in pending_ops for actor in pending.blocked_on}
        return dataclasses.replace(place, waits_for=tuple(sorted(blockers)))

    states = {job.state(rank) for rank in blamed or cause.may_wait_unseen}
    about = about_op(job, cause.row)
    if (
        cause.desync
        and not job.has_step_marks
        and (about["step"] or 0) > (cause.desync.rounds or math.inf)
    ):
        about["step"] = None  # steps were inferred that are shorter than a round of the job's loop
    sides = cause.mismatch.sides if cause.mismatch else {}
    return Finding(
        kind=cause.kind,
        ranks=tuple(blamed),
        message=sentences.describe(job, cause),
        field=cause.mismatch.field if cause.mismatch else "network" if cause.between else None,
        waiting=tuple(sorted({actor.rank for actor in waiting})),
        suspected=cause.suspected,
        **about,
        state=states.pop() if len(states) == 1 else None,
        waited_s=max((wait.age_s for wait in held if wait.age_s is not None), default=None),
        sides=tuple(
            dataclasses.replace(place, value=value)
            for value, rows in sides.items()
            for place in places_of(job, ((each, None) for each in rows))
        ),
        cycle=tuple(actor.rank for actor in cause.cycle),
        waits=tuple(map(with_blockers, places_of(job, map(waited_in, shown.values())))),
        last=last_places(job, sorted(culprits), finished=cause.gpu_is_behind),
        link=cause.link,
        may_wait_unseen=tuple(cause.may_wait_unseen),
        suspects=() if blamed else tuple(cause.ranks),
        **advice_fields(advice_for(job, cause)),
        held_up=tuple(sorted({w.row.rank for w in held if not job.is_in_background(w.row)})),
        faulty_hosts=tuple(faulty_hosts(job, cause, found.rank_waits)),
    )


def _unmatched(job: Job) -> Iterator[Finding]:
    for _, unmatched in zip(range(_MAX_FINDINGS), find_unmatched(job), strict=False):
        yield Finding(
            kind="unmatched",
            ranks=tuple(unmatched.at_fault),
            message=sentences.describe_unmatched(unmatched),
            **about_op(job, unmatched.row),
        )


def _caveats(job: Job, found: Causes) -> Iterator[str]:
    tables = job.tables
    yield from about_records(job)
    if tables.dropped:
        yield f"The oldest {plural(tables.dropped, 'event')} could not be compared"
    if paused := [rank for rank in sorted(job.processes) if job.is_hidden(rank)]:
        yield f"Recording is disabled on {ranks_text(paused)}"
    unnumbered = {
        wait.actor.rank
        for pending in found.graph.pending_ops
        for wait in pending.waits
        if not pending.numbered and wait.long and not wait.failed
    }
    if unnumbered:
        yield (
            f"The op that holds up {ranks_text(sorted(unnumbered))} can't be matched across ranks: "
            "import commlens before init_process_group"
        )
    if (job.events["timing"] == "launch").any() and any(
        job.state(rank) is not ProcessState.EXITED for rank in job.processes
    ):
        yield "Only the launch of some ops is known, so a rank that stalled in one goes unseen"
