"""Diagnoses all the worlds of a job together."""

from commlens.analysis.hangs.findings import Check
from commlens.analysis.job.waits import WorldCheck, join_checks
from commlens.analysis.pipeline import Pipeline


def check_worlds(main: Pipeline, stuck_after_s: float, *, stacks: bool = False) -> Check:
    analyses = [main, *map(Pipeline, main.tables.other_worlds)]
    return join_checks(
        [
            WorldCheck(
                each.tables.world,
                each.tables.is_joined,
                each.tables.processes,
                each.check(stuck_after_s, stacks=stacks and each is main),
            )
            for each in analyses
        ],
        len(analyses) > 1,
        stacks=stacks,
    )
