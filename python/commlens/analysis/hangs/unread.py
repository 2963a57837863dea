"""Keeps the blame from ranks whose files may be among those that could not be read."""

import dataclasses

from commlens.analysis.hangs.findings import Finding, advice_fields
from commlens.analysis.hangs.job import Job
from commlens.wording import ranks_text


def without_unread_ranks(job: Job, finding: Finding) -> Finding:
    """A rank without a record is only suspect while all files that there are have been read."""
    unread = [rank for rank in finding.ranks if rank not in job.processes]
    if not unread or not job.tables.has_unread_files:
        return finding
    if ranks := tuple(rank for rank in finding.ranks if rank in job.processes):
        return dataclasses.replace(finding, ranks=ranks)
    op = f"reached {finding.op}" if finding.op else "took part"
    return dataclasses.replace(
        finding,
        ranks=(),
        suspected=True,
        message=f"it is not known whether {ranks_text(unread)} {op}, since a file could not be "
        "read (see the warnings)",
        **advice_fields(None),
    )
