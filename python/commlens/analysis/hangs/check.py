"""Puts the findings together, with their evidence."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from commlens.analysis.hangs import sentences
from commlens.analysis.hangs.advice import usual_cause
from commlens.analysis.hangs.bypass import about_ddp
from commlens.analysis.hangs.causes import Cause, Causes
from commlens.analysis.hangs.findings import SCHEMA, Check, Finding, Place, RankStack
from commlens.analysis.hangs.hosts import about_records, across_hosts, faulty_hosts
from commlens.analysis.hangs.job import Job, Row
from commlens.analysis.hangs.mismatches import find_mismatches
from commlens.analysis.hangs.order_mismatches import find_order_mismatches
from commlens.analysis.hangs.set_up import with_set_up
from commlens.analysis.hangs.stacks import about_sampling, find_whereabouts
from commlens.analysis.hangs.unmatched import find_unmatched
from commlens.analysis.hangs.waits import Wait, find_waits
from commlens.tables.process import ProcessState
from commlens.wording import plural, ranks_text

STUCK_AFTER_S = 10.0
_MAX_FINDINGS = 100
_ORDER = ("mismatch", "dead", "failed", "deadlock", "stalled", "missing")


def check_job(job: Job, stuck_after_s: float = STUCK_AFTER_S, *, stacks: bool = False) -> Check:
    """With `stacks`, it also says where every rank is."""
    tables = job.tables
    mismatches = find_mismatches(job)
    reorderings = list(find_order_mismatches(job))
    waits = find_waits(job, stuck_after_s)
    found = Causes(job, waits, mismatches, reorderings)
    causes = found.find()
    if not any(
        (cause.kind != "dead" and cause.nodes) or cause.pending for cause in causes
    ) and _is_quiet(job, stuck_after_s):
        # A caller that polls for an op is never seen to be blocked.
        waits = find_waits(job, stuck_after_s, idle_too=True)
        found = Causes(job, waits, mismatches, reorderings)
        causes = found.find()

    causes = across_hosts(job, causes)
    causes.sort(key=lambda cause: (cause.suspected, _began_s(job, cause), _ORDER.index(cause.kind)))
    warnings = [*tables.warnings, *_caveats(job, waits, found), *about_ddp(tables)]
    if len(causes) > _MAX_FINDINGS:
        rest = sorted({rank for cause in causes[_MAX_FINDINGS:] for rank in cause.ranks})
        warnings.append(
            f"{plural(len(causes) - _MAX_FINDINGS, 'more finding')}, about {ranks_text(rest)}, "
            "are left out"
        )
    at_fault = {rank for cause in causes for rank in cause.ranks}
    findings = [_finding(job, waits, found, cause, at_fault) for cause in causes[:_MAX_FINDINGS]]
    findings = with_set_up(job, stuck_after_s, findings)
    if findings:
        at_fault = {rank for finding in findings for rank in finding.ranks}
        at_fault |= {rank for cause in causes[_MAX_FINDINGS:] for rank in cause.ranks}
        ended = sorted(r for r in job.processes.keys() - at_fault if job.has_crashed(r))
        findings[0] = dataclasses.replace(findings[0], ended_after=tuple(ended))
    idle_s = _idle_s(job, stuck_after_s)
    findings = findings or [*_unmatched(job)] or [*_stuck(job, idle_s, stuck_after_s)]
    show_all = stacks or (idle_s is not None and not findings)
    if findings or show_all:
        warnings += about_sampling(tables)
    states = defaultdict(list)
    for process in tables.processes:
        states[process.state.value].append(process.rank)
    return Check(
        schema=SCHEMA,
        findings=tuple(_located(job, finding) for finding in findings),
        world_size=tables.world_size,
        states={state: tuple(ranks) for state, ranks in states.items()},
        events=len(job.events) + tables.left_out,
        stuck_after_s=stuck_after_s,
        warnings=tuple(warnings),
        processes=tables.rank_processes(),
        idle_s=idle_s,
        stacks=_whereabouts(job, sorted(job.processes)) if show_all else None,
    )


def _whereabouts(job: Job, ranks: Sequence[int]) -> tuple[RankStack, ...] | None:
    ranks = [rank for rank in ranks if rank in job.processes and job.processes[rank].is_sampled]
    return find_whereabouts(job, ranks) if ranks else None


def _located(job: Job, finding: Finding) -> Finding:
    return dataclasses.replace(
        finding, hosts=tuple(job.hosts_of(finding.ranks)), stacks=_whereabouts(job, finding.ranks)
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
            last=_last_places(job, ranks),
            **_about_op(job, job.last_rows.get(ranks[0])),
        )


def _about_op(job: Job, row: Row | None) -> dict[str, Any]:
    if row is None:
        return {}
    names = ("op", "group", "seq", "site", "user_site", "region")
    return {name: getattr(row, name) for name in names} | {"step": job.step_of(row)}


def _last_places(job: Job, ranks: Iterable[int]) -> tuple[Place, ...]:
    rows = job.last_rows
    return _places(job, ((rows[rank], job.idle_s(rank)) for rank in ranks if rank in rows))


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


def _finding(
    job: Job, waits: Mapping[int, Wait], found: Causes, cause: Cause, at_fault: set[int]
) -> Finding:
    graph = found.graph
    in_knot = [
        node for node in cause.nodes if isinstance(node, int) and node in graph.pending_op_of
    ]
    held = [*graph.held_up_by(cause.nodes), *in_knot]
    # A rank that is at fault on one thread can be merely waiting on another.
    aside = set(cause.pending.waiters) if cause.pending and cause.pending.on_other_thread else set()
    waiting = [rank for rank in held if rank not in at_fault or rank in aside]
    in_cycle = [rank for rank in cause.ranks if cause.cycle and rank in graph.pending_op_of]
    shown = dict.fromkeys([*cause.cycle, *in_cycle, *waiting])

    def waited_in(rank: int) -> tuple[Row, float | None]:
        wait = waits[rank]
        return graph.pending_op_of[rank].inside.get(rank, wait.row), wait.age_s

    def with_blockers(place: Place) -> Place:
        pending_ops = {graph.pending_op_of[rank] for rank in place.ranks}
        blockers = {rank for pending in pending_ops for rank in pending.blocked_on}
        return dataclasses.replace(place, waits_for=tuple(sorted(blockers)))

    lives = {job.state(rank) for rank in cause.ranks}
    ages_s = [waits[rank].age_s for rank in held]
    sides = cause.mismatch.sides if cause.mismatch else {}
    return Finding(
        kind=cause.kind,
        ranks=tuple(cause.ranks),
        message=sentences.describe(job, cause),
        field=cause.mismatch.field if cause.mismatch else "network" if cause.between else None,
        waiting=tuple(sorted(waiting)),
        suspected=cause.suspected,
        **_about_op(job, cause.row),
        state=lives.pop() if len(lives) == 1 else None,
        waited_s=max((age_s for age_s in ages_s if age_s is not None), default=None),
        sides=tuple(
            dataclasses.replace(place, value=value)
            for value, rows in sides.items()
            for place in _places(job, ((each, None) for each in rows))
        ),
        cycle=tuple(cause.cycle),
        waits=tuple(map(with_blockers, _places(job, map(waited_in, shown)))),
        last=_last_places(job, cause.ranks),
        link=cause.link,
        advice=usual_cause(job, cause),
        held_up=tuple(sorted({r for r in held if not job.is_in_background(waits[r].row)})),
        faulty_hosts=tuple(faulty_hosts(job, cause, waits)),
    )


def _places(job: Job, events: Iterable[tuple[Row, float | None]]) -> tuple[Place, ...]:
    """Ranks at the same op and line are put together, also in different groups of one label."""
    alike: dict[object, list[tuple[Row, float | None]]] = defaultdict(list)
    for row, age_s in events:
        alike[row.op, row.group, row.seq, row.peer, row.site, row.where].append((row, age_s))
    places = []
    for some in alike.values():
        row = some[0][0]
        ranks = tuple(sorted(each.rank for each, _ in some))
        age_s = max((age_s for _, age_s in some if age_s is not None), default=None)
        status = next((each.status for each, _ in some if each.status != "ok"), "ok")
        stack = job.stack_of(row)
        places.append(
            Place(
                ranks=ranks,
                status=status,
                age_s=age_s,
                stack=stack.texts if stack else None,
                **{
                    name: getattr(row, name)
                    for name in ("peer", "purpose", "module", "thread", "where")
                },
                **_about_op(job, row),
            )
        )
    return tuple(places)


def _unmatched(job: Job) -> Iterator[Finding]:
    for _, unmatched in zip(range(_MAX_FINDINGS), find_unmatched(job), strict=False):
        yield Finding(
            kind="unmatched",
            ranks=tuple(unmatched.at_fault),
            message=sentences.describe_unmatched(unmatched),
            **_about_op(job, unmatched.row),
        )


def _caveats(job: Job, waits: Mapping[int, Wait], found: Causes) -> Iterator[str]:
    tables = job.tables
    yield from about_records(job)
    if tables.dropped:
        yield f"The oldest {plural(tables.dropped, 'event')} could not be compared"
    if paused := [rank for rank in sorted(job.processes) if job.is_hidden(rank)]:
        yield f"Recording is disabled on {ranks_text(paused)}"
    unnumbered = [
        rank
        for rank, pending in found.graph.pending_op_of.items()
        if not pending.numbered and waits[rank].long and not waits[rank].failed
    ]
    if unnumbered:
        yield (
            f"The op that holds up {ranks_text(sorted(unnumbered))} can't be matched across ranks: "
            "import commlens before init_process_group"
        )
    if (job.events["timing"] == "launch").any() and any(
        job.state(rank) is not ProcessState.EXITED for rank in job.processes
    ):
        yield "Only the launch of some ops is known, so a rank that stalled in one goes unseen"
