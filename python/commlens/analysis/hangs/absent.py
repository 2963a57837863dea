"""Keeps the blame from ranks that are absent from the input, where that proves nothing of them.

A rank's file may be among those that could not be read, and a dump can be lost.
"""

import dataclasses
from collections.abc import Sequence

from commlens.analysis.hangs.findings import Finding, advice_fields
from commlens.analysis.hangs.job import Job
from commlens.wording import ranks_text


def without_absent_ranks(job: Job, findings: Sequence[Finding]) -> Sequence[Finding]:
    """If a file was not read, a finding about such ranks alone also comes after the others."""
    if job.tables.has_unread_files:
        ordered = sorted(findings, key=lambda each: _absent(job, each) == each.ranks != ())
        return [_unread(finding, _absent(job, finding)) for finding in ordered]
    if job.is_from_dumps:
        return [_undumped(finding, _absent(job, finding)) for finding in findings]
    return findings


def _absent(job: Job, finding: Finding) -> tuple[int, ...]:
    return tuple(rank for rank in finding.ranks if rank not in job.processes)


def _unread(finding: Finding, absent: tuple[int, ...]) -> Finding:
    ranks = tuple(rank for rank in finding.ranks if rank not in absent)
    if ranks or not absent:
        return dataclasses.replace(finding, ranks=ranks)
    op = f"reached {finding.op}" if finding.op else "took part"
    return dataclasses.replace(
        finding,
        ranks=(),
        suspected=True,
        message=f"It is not known whether {ranks_text(absent)} {op}, since a file could not be "
        "read (see the warnings).",
        **advice_fields(None),
    )


def _undumped(finding: Finding, absent: tuple[int, ...]) -> Finding:
    excused = finding.only_suspecting(absent)
    if not absent or excused.ranks or finding.suspects:
        return excused
    return dataclasses.replace(
        excused,
        message=f"There is no dump of {ranks_text(absent)}, for which the other ranks may be "
        "waiting. A rank that has died writes none, but a dump can also be lost or left on its "
        "host.",
    )
