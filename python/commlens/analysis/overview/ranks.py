"""Where each rank's time went, beside a typical rank's."""

import numpy as np
import polars as pl

from commlens.analysis.pipeline import Pipeline
from commlens.analysis.stats.ops import op_means
from commlens.analysis.stats.report import Report
from commlens.analysis.whatif.findings import ExcessWork
from commlens.analysis.windows.summary import Summary

# The page has room for so many rows in all, and shows between these many for a rank.
_MOST_OP_ROWS, _LEAST_PER_RANK, _MOST_PER_RANK = 60_000, 3, 30
_TIMES = ("duration_s", "wait_s", "transfer_s")
OP_KEY = ("op", "group", "group_size", "where")


def describe_ranks(analysis: Pipeline, report: Report, excess: ExcessWork | None) -> pl.DataFrame:
    """A row per process. The work is per step, and null unless the model has judged the rank."""
    processes = report.processes
    lives = [process.state.value for process in analysis.tables.processes]
    adrift = {clock.rank for clock in report.clocks if clock.offset_s is None}
    ranks = pl.DataFrame(
        [
            (each.rank, each.host, each.pid, each.device, life, each.rank not in adrift)
            for each, life in zip(processes, lives, strict=True)
        ],
        {
            "rank": pl.Int64,
            "host": pl.String,
            "pid": pl.Int64,
            "device": pl.String,
            "state": pl.String,
            "aligned": pl.Boolean,
        },
        orient="row",
    )
    none = np.zeros(0, np.int64)
    judged = pl.DataFrame(
        {
            "rank": excess.ranks if excess else none,
            "role": excess.role if excess else none,
            "stage": excess.stage if excess else none,
            "work_s": excess.mean_work_s if excess else np.zeros(0),
        }
    ).with_columns(
        like_work_s=pl.when(pl.len().over("role") > 2).then(pl.col("work_s").median().over("role")),
        all_work_s=pl.col("work_s").median(),
    )
    return ranks.join(judged, on="rank", how="left", maintain_order="left")


def ops_by_rank(analysis: Pipeline, summary: Summary) -> pl.DataFrame:
    """Each rank's costliest ops, by line. A `typical_` time is the median of all that run it."""
    sums = summary.sums["uses"]
    calls = analysis.tables.calls.select(OP_KEY)[sums.keys["call"]]
    uses = sums.frame().hstack(calls)
    means = op_means()
    most = np.clip(_MOST_OP_ROWS // len(analysis.arrays.ranks), _LEAST_PER_RANK, _MOST_PER_RANK)
    return (
        uses.with_columns(rank=analysis.arrays.ranks[sums.keys["process_index"]])
        .group_by("rank", *OP_KEY)
        .agg(
            **{name: means[name] for name in _TIMES},
            count=pl.col("events").sum().cast(pl.Int64),
            total_s=pl.col("duration_s").sum(),
            upper_bound=pl.col("upper_bounds").sum() > 0,
        )
        .with_columns(pl.col(_TIMES).median().over(OP_KEY).name.prefix("typical_"))
        .sort("rank", "total_s", *OP_KEY, descending=[False, True, *[False] * len(OP_KEY)])
        .with_columns(rows=pl.len().over("rank"))
        .filter(pl.int_range(pl.len()).over("rank") < most)
        .drop("total_s")
    )


def groups_by_rank(analysis: Pipeline) -> pl.DataFrame:
    """`rank`, `group_id`, `group` and `group_size`."""
    calls = analysis.tables.calls.select("rank", "group_id", "group", "group_size")
    groups = calls.drop_nulls("group").unique(["rank", "group_id"], maintain_order=True)
    return groups.filter(pl.int_range(pl.len()).over("rank") < _MOST_PER_RANK)
