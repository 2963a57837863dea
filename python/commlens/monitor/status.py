"""A job at this moment: where each rank is, and how the last steps went."""

from dataclasses import dataclass

import polars as pl

from commlens.analysis.diagnosis.check import check_job
from commlens.analysis.diagnosis.findings import Check
from commlens.analysis.model.findings import Verdict
from commlens.analysis.timeline.blocking import MAY_BLOCK
from commlens.analysis.windows.event_table import event_table, in_one_window
from commlens.tables.job import Life, Tables

RECENT_STEPS = 20


@dataclass(frozen=True)
class RankStatus:
    rank: int
    life: Life
    step: int | None = None
    op: str | None = None  # the oldest that it is blocked in, or else its last
    group: str | None = None
    where: str | None = None
    in_op: bool = False
    age_s: float | None = None  # in the op, or since it
    busbw_bytes_per_s: float | None = None
    waiting_share: float | None = None  # of its recent time, blocked for another rank


@dataclass(frozen=True)
class LiveStatus:
    world_size: int
    ranks: tuple[RankStatus, ...]
    step_s: float | None
    verdict: Verdict  # on the last steps
    check: Check


def status_of(tables: Tables, stuck_after_s: float) -> LiveStatus:
    analysis = in_one_window(tables)
    timeline = analysis.timeline()
    lately = analysis.of_steps(None, RECENT_STEPS) if len(analysis.steps.durations) else analysis
    steps = lately.steps
    step_s = (
        float(steps.lengths_s[steps.steady].mean())
        if lately is not analysis and steps.steady.any()
        else None
    )
    verdict = lately.judge(timeline)
    measured = pl.col("busbw").is_not_null()
    span_s = pl.col("end").max() - pl.col("begin").min()
    is_recent = (pl.col("step") >= pl.col("step").max() - RECENT_STEPS).fill_null(True)
    recent = (
        event_table(analysis, timeline)
        .filter(is_recent)
        .group_by("process")
        .agg(
            step=pl.col("step").max(),
            busbw=pl.col("moved").filter(measured).sum()
            / (pl.col("moved") / pl.col("busbw")).sum(),
            share=pl.when(pl.col("match").count() > 0, span_s > 0).then(
                pl.col("for_peers_s").sum() / span_s
            ),
        )
    )
    figures = {process: rest for process, *rest in recent.fill_nan(None).rows()}

    names = ["process", "op", "group", "where", "status", "async_op", "future_taken"]
    events = tables.events([*names, "launch_ns", "end_ns", "blocked_start_ns"])
    in_op = ((pl.col("status") == "pending") & MAY_BLOCK).fill_null(False)
    current = pl.concat(
        [
            events.filter(in_op).unique("process", keep="first"),
            events.unique("process", keep="last"),
        ]
    )
    current = current.unique("process", keep="first").select(
        "process",
        "op",
        "group",
        "where",
        in_op.alias("in_op"),
        pl.coalesce("end_ns", "blocked_start_ns", "launch_ns"),
    )
    places = {process: rest for process, *rest in current.rows()}

    ranks = []
    for process in tables.processes:
        step, busbw, share = figures.get(process.rank, (None, None, None))
        op, group, where, inside, since_ns = places.get(
            process.rank, (None, None, None, False, None)
        )
        known = process.seen_ns is not None and since_ns is not None
        age_s = max((process.seen_ns or 0) - (since_ns or 0), 0) / 1e9 if known else None
        step = process.steps or (None if tables.dropped else step)  # inferred ones count from here
        ranks.append(
            RankStatus(
                process.rank, process.life, step, op, group, where, inside, age_s, busbw, share
            )
        )
    check = check_job(tables, stuck_after_s)
    return LiveStatus(tables.world_size, tuple(ranks), step_s, verdict, check)
