"""A job at this moment: where each rank is, and how the last steps went."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from commlens.analysis.arrays import Floats
from commlens.analysis.event_table import event_table, in_one_window
from commlens.analysis.hangs.findings import Check
from commlens.analysis.job.turns import find_turns, while_busy
from commlens.analysis.steps.run_steps import RunSteps
from commlens.analysis.timeline.open_waits import Evidence, find_open_waits
from commlens.analysis.timeline.ops import Ops
from commlens.analysis.whatif.budget import with_idle_part
from commlens.analysis.whatif.findings import Verdict
from commlens.tables.job import Tables
from commlens.tables.process import ProcessState

_BLOCKED = ("blocked_start_ns", "blocked_end_ns")
RECENT_STEPS = 20  # enough for a verdict, and few enough to follow a change
LEAST_JUDGED = 3  # steps, for anything to be announced of them


@dataclass(frozen=True)
class RankStatus:
    """One rank's row in `commlens top`."""

    rank: int
    host: str | None
    state: ProcessState
    step: int | None = None
    op: str | None = None  # the oldest that it is blocked in, or else its last
    group: str | None = None
    where: str | None = None
    in_op: bool = False
    age_s: float | None = None  # in the op, or since it
    busbw_bytes_per_s: float | None = None
    waiting_share: float | None = None  # of its recent time, blocked for another rank


@dataclass(frozen=True)
class StepParts:
    """Where the median step goes. The waits are means over the ranks."""

    ranks: tuple[int, ...]
    work_s: Floats  # by rank
    for_peers_s: float
    for_transfers_s: float


@dataclass(frozen=True)
class LiveStatus:
    """The analysis of a live job's last steps."""

    world_size: int
    ranks: tuple[RankStatus, ...]
    step_s: float | None  # without idle time
    verdict: Verdict  # on the last steps. Of all its times, only the budget has the idle time.
    check: Check | None  # None if the caller has a diagnosis of its own
    blocked_share: float | None  # of the ranks' time in the last steps
    busbw_by_op: dict[str, float]
    parts: StepParts | None  # None if too few steps could be judged
    busbw_by_group: dict[tuple[str, str], float]  # by dimension and op, the most bytes first

    @property
    def idle_s(self) -> float:
        """Of a mean step."""
        return sum(each.time_s for each in self.verdict.budget.parts if each.part == "idle")

    @property
    def best_step_s(self) -> float | None:
        """What the budget would add up to with all slowdowns fixed. None where that is in doubt."""
        verdict = self.verdict
        if not verdict.budget.parts or (verdict.doubt and not verdict.slowdowns):
            return None
        gains_s = sum(each.gain_s for each in verdict.slowdowns)
        return sum(each.time_s for each in verdict.budget.parts) - gains_s


def status_of(
    tables: Tables,
    stuck_after_s: float | None,
    steps_back: int = RECENT_STEPS,
    step_now: int | None = None,
) -> LiveStatus:
    """Without `stuck_after_s`, the job is not diagnosed.

    `step_now` numbers steps that are inferred from only the end of a record.
    """
    analysis = in_one_window(tables)
    timeline = analysis.timeline()
    check = analysis.check(stuck_after_s, timeline=timeline) if stuck_after_s else None
    places = _places(tables, timeline.ops)
    busy = while_busy(tables, find_turns(tables))
    if busy is not tables:
        analysis = in_one_window(busy)
        timeline = analysis.timeline()
    lately = analysis.of_steps(None, steps_back) if len(analysis.steps.durations) else analysis
    steps = lately.steps
    step_s = (
        float(steps.lengths_s[steps.steady].mean())
        if lately is not analysis and steps.steady.any()
        else None
    )
    verdict = lately.judge(timeline)
    idle_s = float(steps.idle_s[steps.steady].mean()) if step_s else 0
    budget = dataclasses.replace(verdict.budget, parts=with_idle_part(verdict.budget.parts, idle_s))
    verdict = dataclasses.replace(verdict, budget=budget)
    measured = pl.col("busbw").is_not_null()
    mean_busbw = pl.col("moved").filter(measured).sum() / (pl.col("moved") / pl.col("busbw")).sum()
    span_s = pl.col("end").max() - pl.col("begin").min()
    is_recent = (pl.col("step") >= pl.col("step").max() - steps_back).fill_null(True)
    table = event_table(analysis, timeline).with_columns(blocked_s=timeline.waits.blocked_s)
    table = table.filter(is_recent)
    recent = table.group_by("process").agg(
        step=pl.col("step").max(),
        busbw=mean_busbw,
        share=pl.when(pl.col("match").count() > 0, span_s > 0).then(
            pl.col("for_peers_s").sum() / span_s
        ),
        blocked=pl.when(span_s > 0).then(pl.col("blocked_s").sum() / span_s),
    )
    by_op = table.group_by("op").agg(busbw=mean_busbw).fill_nan(None).drop_nulls().sort("op")
    dimensions = {each.group: each.dimension for each in budget.parts if each.dimension}
    by_group = (
        table.filter(measured)
        .group_by(pl.col("group").replace(dimensions), "op")
        .agg(busbw=mean_busbw, moved=pl.col("moved").sum())
        .fill_nan(None)
        .drop_nulls()
        .sort(-pl.col("moved"), "group", "op")
    )
    if tables.dropped and not analysis.steps.is_marked:
        shifted = pl.col("step") - pl.col("step").max() + pl.lit(step_now, pl.Int64)
        recent = recent.with_columns(step=shifted)
    recent = recent.fill_nan(None)
    figures = {process: rest for process, *rest in recent.drop("blocked").rows()}

    ranks = []
    for process in tables.processes:
        step, busbw, share = figures.get(process.rank, (None, None, None))
        op, group, where, inside, since_ns = places.get(
            process.rank, (None, None, None, False, None)
        )
        known = process.seen_ns is not None and since_ns is not None
        age_s = max((process.seen_ns or 0) - (since_ns or 0), 0) / 1e9 if known else None
        ranks.append(
            RankStatus(
                process.rank,
                process.host or None,
                process.state,
                process.steps or step,
                op,
                group,
                where,
                inside,
                age_s,
                busbw,
                share,
            )
        )
    blocked = recent.select(pl.col("blocked").mean()).item()
    parts = _step_parts(table, steps) if verdict.judged_steps >= LEAST_JUDGED else None
    return LiveStatus(
        tables.world_size,
        tuple(ranks),
        step_s,
        verdict,
        check,
        blocked,
        dict(by_op.rows()),
        parts,
        {(group, op): busbw for group, op, busbw, _ in by_group.rows()},
    )


def _step_parts(events: pl.DataFrame, steps: RunSteps) -> StepParts | None:
    waits = (
        events.filter(pl.col("step").is_in(steps.steady_numbers))
        .group_by("process", "step")
        .agg(pl.col("blocked_s", "for_peers_s").fill_nan(None).sum())
        .group_by("process")
        .median()
        .sort("process")
    )
    if waits.is_empty():
        return None
    blocked_s, for_peers_s = waits["blocked_s"].to_numpy(), waits["for_peers_s"].to_numpy()
    work_s = np.median(steps.lengths_s[steps.steady]) - blocked_s
    return StepParts(
        tuple(waits["process"]),
        work_s.clip(0),
        float(for_peers_s.mean()),
        float((blocked_s - for_peers_s).clip(0).mean()),
    )


def _places(tables: Tables, ops: Ops) -> dict[int, list[Any]]:
    """By process: the op, its group and line, whether the rank waits in it, and since when."""
    events = tables.events(["process", "op", "group", "where", "launch_ns", "end_ns", *_BLOCKED])
    waits = find_open_waits(ops, tables.calls, np.zeros(len(ops), np.bool_), polled=False)
    if len(waits):
        waits = waits.filter(pl.col("evidence").is_in([Evidence.BLOCKED, Evidence.LIKELY]))
    is_open = pl.int_range(pl.len()).is_in(waits["position"].to_list() if len(waits) else [])
    # A running rank's events are read a moment after it was last seen, and may have ended by then.
    running = {
        each.rank: each.seen_ns for each in tables.processes if each.state is ProcessState.RUNNING
    }
    seen_ns = pl.col("process").replace_strict(running, default=None, return_dtype=pl.Int64)
    was_open = seen_ns.is_between(*_BLOCKED, closed="left").fill_null(False)
    events = events.with_columns(in_op=is_open | was_open)
    current = pl.concat([events.filter("in_op"), events.unique("process", keep="last")])
    began_ns = pl.coalesce("blocked_start_ns", "launch_ns")
    since_ns = pl.when("in_op").then(began_ns).otherwise(pl.coalesce("end_ns", began_ns))
    current = current.unique("process", keep="first")
    rows = current.select("process", "op", "group", "where", "in_op", since_ns).rows()
    return {process: rest for process, *rest in rows}
