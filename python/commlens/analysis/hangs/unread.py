"""Keeps the blame from ranks whose files may be among those that could not be read."""

import dataclasses
from collections.abc import Sequence

from commlens.analysis.hangs.findings import Finding, advice_fields
from commlens.analysis.hangs.job import Job
from commlens.wording import ranks_text


def without_unread_ranks(job: Job, findings: Sequence[Finding]) -> Sequence[Finding]:
    """A rank without a record is only suspect if all files were read.

    Otherwise a finding about such ranks alone puts none at fault, and comes after the others.
    """
    if not job.tables.has_unread_files:
        return findings
    ordered = sorted(
        findings, key=lambda each: bool(each.ranks) and job.processes.keys().isdisjoint(each.ranks)
    )
    return [_excused(job, finding) for finding in ordered]


def _excused(job: Job, finding: Finding) -> Finding:
    if not (unread := [rank for rank in finding.ranks if rank not in job.processes]):
        return finding
    if ranks := tuple(rank for rank in finding.ranks if rank in job.processes):
        return dataclasses.replace(finding, ranks=ranks)
    op = f"reached {finding.op}" if finding.op else "took part"
    return dataclasses.replace(
        finding,
        ranks=(),
        suspected=True,
        message=f"It is not known whether {ranks_text(unread)} {op}, since a file could not be "
        "read (see the warnings).",
        **advice_fields(None),
    )
