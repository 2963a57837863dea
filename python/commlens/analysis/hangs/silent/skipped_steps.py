"""Finds a step of the optimizer that some ranks took and others left out.

Ranks that reduce their gradients together have had equally many backward passes that reduce, so
they must step after the same ones.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from commlens.analysis.arrays import Integers
from commlens.analysis.hangs.findings import Advice, Finding, advice_fields
from commlens.analysis.hangs.job import Job
from commlens.analysis.hangs.silent.updates import first_step_of, line_of, sites_of, updates_by_rank
from commlens.record.updates import UpdateRun
from commlens.wording import plural, ranks_text

_MOST_STEPS = 1_000_000  # of a run, the newest, that are compared

_ADVICE = Advice(
    "Each rank decides by itself whether to step. Possible causes: a test of its own loss, or a "
    "GradScaler that sees only its own gradients or has a scale of its own.",
    "All-reduce the decision with ReduceOp.MAX, so that all ranks skip or none does. Under FSDP1, "
    "use ShardedGradScaler.",
)


def find_skipped_steps(job: Job) -> Iterator[Finding]:
    updates = updates_by_rank(job)
    rhythms = {rank: tuple(run.passes for run in runs) for rank, runs in updates.items()}
    calls = job.tables.calls
    # DDP's join reduces for a rank that has run out of batches, outside any backward pass.
    if len(set(rhythms.values())) < 2 or (calls["purpose"] == "ddp_join").any():
        return
    reducing = calls.filter(pl.col("purpose").is_in(["ddp_bucket", "fsdp_reduce"]))
    groups = reducing.group_by("group_id").agg(pl.col("rank").unique().sort())
    for ranks in sorted(groups["rank"].to_list()):
        sides = defaultdict(list)
        for rank in (each for each in ranks if each in rhythms):
            sides[rhythms[rank]].append(rank)
        if finding := _compare(job, list(sides.values())):
            yield finding
            return


def _passes_of(runs: Sequence[UpdateRun]) -> Integers:
    newest = [run.passes[-_MOST_STEPS:] for run in runs]
    return np.unique(np.concatenate([np.arange(e.start, e.stop, e.step) for e in newest]))


def _compare(job: Job, sides: list[list[int]]) -> Finding | None:
    if len(sides) < 2:
        return None
    passes = [_passes_of(job.processes[side[0]].updates) for side in sides]
    # A record may have lost its oldest runs, and a rank may have yet to take its newest step.
    is_whole = not any(job.processes[side[0]].dropped for side in sides)
    low = 0 if is_whole else max(_known_from(job.processes[side[0]].updates) for side in sides)
    high = min(each[-1] for each in passes)
    everyone = np.unique(np.concatenate(passes))
    everyone = everyone[(everyone >= low) & (everyone <= high)]
    skipped = [np.setdiff1d(everyone, each) for each in passes]
    if not any(map(len, skipped)):
        return None
    first = int(min(each[0] for each in skipped if len(each)))
    ours = sorted(r for side, own in zip(sides, skipped, strict=True) if first in own for r in side)
    theirs = sorted({rank for side in sides for rank in side} - set(ours))
    run = next(each for each in job.processes[theirs[0]].updates if first in each.passes)
    step = first_step_of(job, theirs[0], run) + run.passes.index(first)
    count = len(np.unique(np.concatenate(skipped)))
    again = f" The ranks differ so in {plural(count, 'step')}." * (count > 1)
    return Finding(
        kind="mismatch",
        field="optimizer_step",
        ranks=tuple(ours),
        message=f"In step {step}, {ranks_text(ours)} left out the optimizer's step at "
        f"{line_of(run)}, which {ranks_text(theirs)} took with the same gradients.{again} So the "
        "ranks' weights diverge.",
        step=step,
        **sites_of(run),
        **advice_fields(_ADVICE),
    )


def _known_from(runs: Sequence[UpdateRun]) -> int:
    """The pass from which a record that has wrapped has the steps of all its optimizers."""
    firsts = {run.optimizer: run.passes[-_MOST_STEPS:][0] for run in reversed(runs)}
    return max(firsts.values())
