"""Puts the findings together, with their evidence."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from commlens.analysis.diagnosis import sentences
from commlens.analysis.diagnosis.causes import Cause, Causes
from commlens.analysis.diagnosis.findings import SCHEMA, Check, Finding, Place
from commlens.analysis.diagnosis.job import Job, Row
from commlens.analysis.diagnosis.mismatches import find_mismatches
from commlens.analysis.diagnosis.unmatched import find_unmatched
from commlens.analysis.diagnosis.waits import Wait, find_waits
from commlens.errors import InputError
from commlens.tables.job import Life, Tables
from commlens.wording import plural, ranks_text, runs_text

STUCK_AFTER_S = 10.0
_MAX_FINDINGS = 100
_ORDER = ("mismatch", "dead", "failed", "deadlock", "stalled", "missing")


def check_job(tables: Tables, stuck_after_s: float = STUCK_AFTER_S) -> Check:
    if not stuck_after_s > 0 or stuck_after_s == float("inf"):
        raise InputError(f"an op can't count as stuck after {stuck_after_s} seconds")
    job = Job(tables)
    mismatches = find_mismatches(job)
    waits = find_waits(job, stuck_after_s)
    found = Causes(job, waits, mismatches)
    causes = found.find()
    if not causes and _is_quiet(job, stuck_after_s):
        # A caller that polls for an op is never seen to be blocked.
        waits = find_waits(job, stuck_after_s, idle_too=True)
        found = Causes(job, waits, mismatches)
        causes = found.find()

    causes.sort(key=lambda cause: (cause.suspected, _began_s(job, cause), _ORDER.index(cause.kind)))
    warnings = [*tables.warnings, *_caveats(job, waits, found)]
    if len(causes) > _MAX_FINDINGS:
        rest = sorted({rank for cause in causes[_MAX_FINDINGS:] for rank in cause.ranks})
        warnings.append(
            f"{plural(len(causes) - _MAX_FINDINGS, 'more finding')}, about {ranks_text(rest)}, "
            "are left out"
        )
    at_fault = {rank for cause in causes for rank in cause.ranks}
    findings = [_finding(job, waits, found, cause, at_fault) for cause in causes[:_MAX_FINDINGS]]
    if findings:
        ended = sorted(r for r in job.processes.keys() - at_fault if job.has_crashed(r))
        findings[0] = dataclasses.replace(findings[0], ended_after=tuple(ended))
    states = defaultdict(list)
    for process in tables.processes:
        states[process.life.value].append(process.rank)
    return Check(
        schema=SCHEMA,
        findings=tuple(findings or _unmatched(job)),
        world_size=tables.world_size,
        states={state: tuple(ranks) for state, ranks in states.items()},
        events=len(job.events),
        stuck_after_s=stuck_after_s,
        warnings=tuple(warnings),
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


def _finding(
    job: Job, waits: Mapping[int, Wait], found: Causes, cause: Cause, at_fault: set[int]
) -> Finding:
    graph = found.graph
    in_knot = [
        node for node in cause.nodes if isinstance(node, int) and node in graph.pending_op_of
    ]
    held = [*graph.held_up_by(cause.nodes), *in_knot]
    waiting = [rank for rank in held if rank not in at_fault]
    shown = dict.fromkeys([*cause.cycle, *waiting])

    def waited_in(rank: int) -> tuple[Row, float | None]:
        wait = waits[rank]
        return graph.pending_op_of[rank].inside.get(rank, wait.row), wait.age_s

    def did_last(rank: int) -> tuple[Row, float | None]:
        row, seen_ns = job.last_rows[rank], job.processes[rank].seen_ns
        return row, seen_ns and max(seen_ns - (row.end_ns or row.launch_ns), 0) / 1e9

    lives = {job.life(rank) for rank in cause.ranks}
    ages_s = [waits[rank].age_s for rank in held]
    sides = cause.mismatch.sides if cause.mismatch else {}
    row = cause.row
    return Finding(
        kind=cause.kind,
        ranks=tuple(cause.ranks),
        message=sentences.describe(job, cause),
        field=cause.mismatch.field if cause.mismatch else None,
        waiting=tuple(sorted(waiting)),
        suspected=cause.suspected,
        op=row.op if row else None,
        group=row.group if row else None,
        seq=row.seq if row else None,
        site=row.site if row else None,
        state=lives.pop() if len(lives) == 1 else None,
        waited_s=max((age_s for age_s in ages_s if age_s is not None), default=None),
        sides=tuple(
            dataclasses.replace(place, value=value)
            for value, rows in sides.items()
            for place in _places((each, None) for each in rows)
        ),
        cycle=tuple(cause.cycle),
        waits=_places(map(waited_in, shown)),
        last=_places(did_last(rank) for rank in cause.ranks if rank in job.last_rows),
        link=cause.link,
    )


def _places(events: Iterable[tuple[Row, float | None]]) -> tuple[Place, ...]:
    """Ranks at the same op and line are put together, also in different groups of one label."""
    alike: dict[object, list[tuple[Row, float | None]]] = defaultdict(list)
    for row, age_s in events:
        alike[row.op, row.group, row.seq, row.peer, row.site].append((row, age_s))
    places = []
    for some in alike.values():
        row = some[0][0]
        ranks = tuple(sorted(each.rank for each, _ in some))
        age_s = max((age_s for _, age_s in some if age_s is not None), default=None)
        status = next((each.status for each, _ in some if each.status != "ok"), "ok")
        places.append(
            Place(ranks, row.op, row.group, row.seq, row.peer, row.site, row.step, status, age_s)
        )
    return tuple(places)


def _unmatched(job: Job) -> Iterator[Finding]:
    for _, unmatched in zip(range(_MAX_FINDINGS), find_unmatched(job), strict=False):
        row = unmatched.row
        yield Finding(
            kind="unmatched",
            ranks=tuple(unmatched.at_fault),
            message=sentences.describe_unmatched(unmatched),
            op=row.op,
            group=row.group,
            seq=row.seq,
            site=row.site,
        )


def _caveats(job: Job, waits: Mapping[int, Wait], found: Causes) -> Iterator[str]:
    tables = job.tables
    if gaps := tables.absent_ranks:
        yield f"There is no usable record of {runs_text('rank', gaps)}"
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
        job.life(rank) is not Life.EXITED for rank in job.processes
    ):
        yield "Only the launch of some ops is known, so a rank that stalled in one goes unseen"
