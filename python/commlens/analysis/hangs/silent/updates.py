"""Places the steps of an optimizer in the job: at which line, and in which of its steps."""

import os
from typing import Any

from commlens.analysis.hangs.job import Job
from commlens.record.layout import Pause
from commlens.record.updates import UpdateRun


def updates_by_rank(job: Job) -> dict[int, tuple[UpdateRun, ...]]:
    """A rank that disabled its recording for a while may have reduced anything meanwhile.

    A process trains in its own world, and not in one that it has joined to send its weights.
    """
    return {
        rank: process.updates
        for rank, process in sorted(job.processes.items())
        if process.updates and process.pause is Pause.NEVER and not job.tables.is_joined
    }


def line_of(run: UpdateRun) -> str:
    return (run.stack.where if run.stack else os.path.basename(run.site or "")) or "an unknown line"


def first_step_of(job: Job, rank: int, run: UpdateRun) -> int:
    step = job.step_at(rank, run.first_ns)
    return run.first_step if step is None else step


def sites_of(run: UpdateRun) -> dict[str, Any]:
    """The fields of a finding that name the line of the optimizer's step."""
    return {"site": run.site, "user_site": run.stack.user_site if run.stack else None}
