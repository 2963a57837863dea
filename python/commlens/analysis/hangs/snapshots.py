"""Keeps findings from Flight Recorder dumps to what such snapshots prove.

A dump shows neither whether a GPU began an op, nor which send belongs to which recv.
"""

import dataclasses
from collections.abc import Sequence

from commlens.analysis.hangs.causes import Cause
from commlens.analysis.hangs.findings import Finding
from commlens.analysis.hangs.graph import PendingOp
from commlens.analysis.hangs.job import Job


def within_evidence(job: Job, causes: Sequence[Cause], findings: list[Finding]) -> list[Finding]:
    """Takes a finding for each of the first causes, and makes suspects of unproven culprits."""
    if not job.is_from_dumps:
        return findings
    pairs = list(zip(causes, findings, strict=False))
    # A send that is listed as pending may have been received, so a cycle through it may be none.
    proven = [(cause, each) for cause, each in pairs if not _rests_on_a_message(each)]
    if len(proven) == 1 < len(pairs):
        cause, only = proven[0]
        waits = tuple(place for _, each in pairs for place in each.waits)
        waiting = tuple(sorted({rank for place in waits for rank in place.ranks} - set(only.ranks)))
        proven = [(cause, dataclasses.replace(only, waits=waits, waiting=waiting, held_up=waiting))]
    return [_proven_part(job, cause, finding) for cause, finding in proven or pairs]


def _rests_on_a_message(finding: Finding) -> bool:
    unpaired = (place for place in finding.waits if place.peer is not None and place.seq is None)
    return finding.kind == "deadlock" and any(set(p.ranks) & set(finding.cycle) for p in unpaired)


def _are_alone(cause: Cause) -> bool:
    """Whether each rank is the only one left in its op. A dead link starves all that follow it."""
    ops = (node for node in cause.nodes if isinstance(node, PendingOp) and not node.blocked_on)
    return all(len(each.inside) == 1 and not each.hidden for each in ops)


def _may_wait_for_an_absent_rank(job: Job, cause: Cause, rank: int) -> bool:
    """Some recorders retire an op at its launch, so a rank may still be in its last one."""
    last = job.last_rows.get(rank)
    if cause.kind != "missing" or not last or not cause.row or last.group_id == cause.row.group_id:
        return False
    return any(member not in job.processes for member in job.members(last))


def _proven_part(job: Job, cause: Cause, finding: Finding) -> Finding:
    pending = cause.pending
    if cause.kind == "stalled" and pending and not (pending.finished or pending.blocked_on):
        return dataclasses.replace(
            finding,
            ranks=(),
            waiting=tuple(sorted({*finding.ranks, *finding.waiting})),
            message=f"{finding.message} A link or any one GPU may have failed, and "
            "TORCH_NCCL_ENABLE_TIMING=1 would show which GPUs began the op.",
        )
    if cause.kind == "stalled" and pending and pending.finished and not _are_alone(cause):
        return dataclasses.replace(
            finding,
            ranks=(),
            suspects=finding.ranks,
            message=f"{finding.message} That points to a link on the data's way to them.",
        )
    if not finding.ranks:
        return finding
    if _rests_on_a_message(finding) or cause.is_tie:
        return finding.only_suspecting(finding.ranks)
    held = {rank for rank in finding.ranks if _may_wait_for_an_absent_rank(job, cause, rank)}
    return finding.only_suspecting(held)
