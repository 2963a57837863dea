"""Says how far each attempt of a job got and what ended it, and what share of the time trained."""

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from commlens.analysis.hangs.findings import SILENT_FIELDS, AttemptRow, Finding
from commlens.analysis.job.diagnosis import check_worlds
from commlens.analysis.job.turns import find_turns, while_busy
from commlens.analysis.pipeline import Pipeline
from commlens.analysis.steps.run_steps import RunSteps
from commlens.errors import InputError
from commlens.tables.job import Tables
from commlens.tables.process import ProcessState

FINISHED, RUNNING = "finished", "running"


class Attempts(NamedTuple):
    """The attempts of one job, oldest first."""

    attempts: tuple[AttemptRow, ...]
    goodput: float | None  # the time in steps, over the time from the first start to the last end
    repeated_hosts: tuple[str, ...]  # that were at fault in more than one


class _Measured(NamedTuple):
    """The times are Unix times, by the first rank's clock."""

    row: AttemptRow
    began_s: float
    ended_s: float
    stepping_s: tuple[float, float] | None  # the start of its first step, and the end of its last


def find_attempts(
    tables: Tables, steps: RunSteps, findings: Sequence[Finding], stuck_after_s: float
) -> Attempts:
    """An attempt that finished ends its job, so a later run into the same directory is another."""
    if tables.attempt is None:
        return Attempts((), None, ())
    own = _measure(tables, steps, findings)
    earlier = _read_until_finished(tables.earlier_attempts[::-1], stuck_after_s)
    later = _read_until_finished(tables.later_attempts, stuck_after_s)
    chain = [each for each in earlier if each.row.ended_by != FINISHED][::-1]
    chain += [own, *(later if own.row.ended_by != FINISHED else ())]
    chain = [each for each in chain if each is own or not _ran_beside(each, own)]
    rows = [chain[0].row]
    for before, each in itertools.pairwise(chain):
        stopped_s = before.stepping_s[1] if before.stepping_s else before.ended_s
        resumed_s = each.stepping_s[0] if each.stepping_s else each.began_s
        rows.append(dataclasses.replace(each.row, restart_s=max(resumed_s - stopped_s, 0)))
    whole_s, in_steps_s = chain[-1].ended_s - chain[0].began_s, sum(r.in_steps_s for r in rows)
    hosts = Counter(host for row in rows for host in row.hosts)
    return Attempts(
        tuple(rows),
        min(in_steps_s / whole_s, 1) if whole_s > 0 and in_steps_s else None,
        tuple(sorted(host for host, count in hosts.items() if count > 1)),
    )


def _ran_beside(one: _Measured, other: _Measured) -> bool:
    """Then they are two jobs in one directory. An attempt may linger while the next one starts."""
    first, second = sorted((one, other), key=lambda each: each.row.attempt)
    resumed_s = second.stepping_s[0] if second.stepping_s else second.ended_s
    stopped_s = first.stepping_s[1] if first.stepping_s else first.began_s
    return first.row.ended_by == RUNNING or stopped_s > resumed_s


def _read_until_finished(
    readers: Sequence[Callable[[], Tables]], stuck_after_s: float
) -> Iterable[_Measured]:
    for read in readers:
        with contextlib.suppress(InputError):  # its files have gone, or are damaged
            tables = read()
            findings = check_worlds(Pipeline(tables), stuck_after_s).findings
            busy = while_busy(tables, find_turns(tables))
            yield (one := _measure(busy, Pipeline(busy).steps, findings))
            if one.row.ended_by == FINISHED:
                return


def _measure(tables: Tables, steps: RunSteps, findings: Sequence[Finding]) -> _Measured:
    first, processes = tables.processes[0], tables.processes
    offsets_ns = np.array(tables.clock_offsets_ns(first)) + first.unix_offset_ns
    began_s = (offsets_ns + [each.started_ns or 0 for each in processes]).min() / 1e9
    ended_s = (offsets_ns + [each.seen_ns or 0 for each in processes]).max() / 1e9
    finding = next((each for each in findings if each.field not in SILENT_FIELDS), None)
    states = {each.state for each in processes}
    if states & {ProcessState.RUNNING, ProcessState.STOPPED}:
        ended_by, finding = RUNNING, None
    elif finding:
        ended_by = finding.kind
    else:
        is_clean = states == {ProcessState.EXITED} and not any(p.exit_code for p in processes)
        ended_by = FINISHED if is_clean else "unknown"
    stepping_s, in_steps_s = None, 0.0
    if steps.found and len(steps.steps):
        ends_ns = steps.boundaries.end_ns[steps.boundaries.rows_of(steps.lead_process)]
        lead_ns = offsets_ns[steps.lead_process]
        first_ns, usual_s = ends_ns[0] + lead_ns, float(np.median(steps.lengths_s))
        if tables.dropped and len(tables.milestones.steps):
            first_ns = min(first_ns, tables.milestones.end_ns[0] + offsets_ns[0])
        last_s = (ends_ns[-1] + lead_ns) / 1e9
        stepping_s = first_ns / 1e9 - usual_s, last_s + steps.idle_s.sum()
        # The steps that a full record has lost are taken to have been like the rest.
        spent_s = (steps.lengths_s + steps.idle_s).sum()
        share = (steps.lengths_s - steps.between_s).sum() / spent_s if spent_s > 0 else 0
        in_steps_s = float(share * (stepping_s[1] - stepping_s[0]))
    row = AttemptRow(
        attempt=tables.attempt or 1,
        ended_by=ended_by,
        ranks=finding.ranks if finding else (),
        steps=steps.count if steps.found else None,
        duration_s=float(ended_s - began_s),
        in_steps_s=in_steps_s,
        hosts=finding.hosts if finding else (),
        world=finding.world if finding else None,
        message=finding.message if finding else None,
    )
    return _Measured(row, float(began_s), float(ended_s), stepping_s)
