"""The budget of each rank in each step, as a frame for users to plot and filter."""

import numpy as np
import polars as pl

from commlens.analysis.arrays import Groups
from commlens.analysis.pipeline import Pipeline
from commlens.analysis.whatif.actions import actions_of, free_ns_of
from commlens.analysis.whatif.phase_times import PHASES, on_step_actor, seconds_in_phases
from commlens.analysis.whatif.work_table import step_stats_of

_KEY = ["process_index", "step"]
_IN_PHASES = ["data_s", "forward_s", "backward_s", "optimizer_s"]


def find_rank_steps(analysis: Pipeline) -> pl.DataFrame:
    """It has the steps in which a rank ran ops, and that are on record in full."""
    steps, processes = analysis.steps, analysis.tables.processes
    sums = (
        pl.concat(_sum_window(analysis, window) for window in range(len(analysis.windows)))
        .group_by(_KEY)
        .sum()
        .sort(_KEY)
    )
    # After a step without ops, a rank's first work reaches back into that one.
    follows = (pl.col("step").diff().over("process_index") == 1) | steps.boundaries.is_sample
    of_job = pl.DataFrame({"step": steps.steps, "idle_s": steps.idle_s}).filter(steps.found)
    ranks = pl.DataFrame(
        [
            (index, each.rank, each.host or None, len(analysis.phases.of(index)) > 0)
            for index, each in enumerate(processes)
        ],
        {"process_index": pl.Int64, "rank": pl.Int64, "host": pl.String, "has_phases": pl.Boolean},
        orient="row",
    )
    blocked_s = (pl.col("busy_s") - pl.col("work_s")).clip(0)
    return (
        sums.filter(follows, pl.col("gaps") == 0, pl.col("busy_s").is_finite())
        .join(of_job, "step")
        .join(ranks, "process_index")
        .select(
            "step",
            "rank",
            "host",
            (pl.col("busy_s") + pl.col("idle_s")).alias("step_s"),
            *(pl.when("has_phases").then(name) for name in _IN_PHASES),
            other_s=(pl.col("work_s") - pl.sum_horizontal(_IN_PHASES)).clip(0),
            exposed_communication_s=blocked_s,
            idle_s="idle_s",
            waiting_s=pl.when(unmatched=0).then(pl.col("waiting_s").clip(0, blocked_s)),
            warmup=pl.col("step") < steps.warmup,
        )
        .sort("step", "rank")
    )


def _sum_window(analysis: Pipeline, window: int) -> pl.DataFrame:
    timeline = analysis.timeline(window)
    ops, actions = timeline.ops, actions_of(timeline)
    calls, event = ops.events.calls, actions.event
    on_gpu = (calls.synchronizes & ~calls.on_host)[ops.events.call[event]]
    free_ns, work_s = free_ns_of(ops, actions), np.nan_to_num(actions.work_s)
    phases_s, process_index = np.zeros((len(PHASES), len(event))), actions.process_index
    for each in np.unique(process_index).tolist():
        rows = slice(*process_index.searchsorted([each, each + 1]))
        if len(own := on_step_actor(analysis.phases.of(each), on_gpu[rows].any())):
            phases_s[:, rows] = seconds_in_phases(own, free_ns[rows], work_s[rows])
    with np.errstate(invalid="ignore"):  # a rank's first action has no start
        busy_s = actions.until - actions.free_since
    waits = np.where(actions.waits, np.nan_to_num(timeline.waits.for_peers_s[event]), 0)
    values = {f"{name}_s": each for name, each in zip(PHASES, phases_s, strict=True)} | {
        "busy_s": busy_s,
        "work_s": work_s,
        "waiting_s": waits,
        "unmatched": (actions.waits & ~ops.matches.matched[event]).astype(np.float64),
    }
    rows_here = np.flatnonzero(ops.own[event])
    keys = {"process_index": process_index[rows_here], "step": actions.step[rows_here]}
    cells = Groups.of(*keys.values())
    sums = pl.DataFrame(
        {name: key[cells.firsts].astype(np.int64) for name, key in keys.items()}
        | {name: cells.sum(each[rows_here]) for name, each in values.items()}
    )
    stats = step_stats_of(timeline, actions)
    gaps = pl.DataFrame(
        {name: stats[name].astype(np.int64) for name in _KEY} | {"gaps": np.isnan(stats["work_s"])}
    )
    return sums.join(gaps.group_by(_KEY).sum(), _KEY)
