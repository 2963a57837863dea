"""Finds the faults with which a job runs on, and exits 0 with wrong weights."""

from collections.abc import Iterator

from commlens.analysis.hangs.findings import Finding
from commlens.analysis.hangs.job import Job
from commlens.analysis.hangs.silent.skipped_steps import find_skipped_steps
from commlens.analysis.hangs.silent.unreduced import find_unreduced
from commlens.analysis.hangs.silent.unwaited import find_unwaited


def find_silent_faults(job: Job) -> Iterator[Finding]:
    yield from find_unreduced(job)
    yield from find_unwaited(job)
    yield from find_skipped_steps(job)
