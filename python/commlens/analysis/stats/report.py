"""What ran, how fast, and who made the others wait."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np
import polars as pl

from commlens.analysis.hangs.findings import AttemptRow, Finding
from commlens.analysis.job.history import History, find_history
from commlens.analysis.job.turns import World
from commlens.analysis.ops.calls import KIND
from commlens.analysis.ops.clocks import Clock, describe_clocks
from commlens.analysis.ops.matching import Unusable
from commlens.analysis.pipeline import Outcome, Pipeline
from commlens.analysis.stats.breakdown import KEYS, Share, Steps, break_down, summarise_steps
from commlens.analysis.stats.caveats import find_caveats
from commlens.analysis.stats.ops import OpRow, shared_busbw, summarise_ops
from commlens.analysis.stats.totals import Total, find_totals
from commlens.analysis.stats.traffic import (
    Flow,
    Imbalance,
    exchanges_of,
    find_imbalances,
    find_traffic,
)
from commlens.analysis.whatif.budget import with_idle_part
from commlens.analysis.whatif.findings import (
    BudgetPart,
    DataLoading,
    Slowdown,
    SlowGroup,
    SlowStep,
    StageBudget,
    StepKind,
    Straggler,
    WhatIf,
)
from commlens.analysis.windows.summary import Summary
from commlens.display import Displayed
from commlens.tables.bench import Bench
from commlens.tables.process import RankProcess

_T = TypeVar("_T")
SCHEMA = 1
SCREEN_ROWS = 12  # which leaves room for the verdict on a terminal of 24 lines
_SCREEN_SIZES = 6  # of one op, so that it takes at most half of those rows
_CALL_FIELDS = [*KIND, "rank", "group_id", "bytes", "site", "region", "seq_aligned"]
_CALL_FIELDS += ["user_site", "purpose", "module"]


@dataclass(frozen=True, repr=False)
class Report(Displayed):
    """What `commlens report` says. docs/reference/report.md describes each field."""

    schema: int
    world_size: int
    ranks: tuple[int, ...]
    events: int
    dropped: int
    steps: Steps | None
    ops: tuple[OpRow, ...]
    shared_busbw_bytes_per_s: float | None
    hidden_share: float | None
    stragglers: tuple[Straggler, ...]
    slow_steps: tuple[SlowStep, ...]
    judged_steps: int
    slow_groups: tuple[SlowGroup, ...]
    imbalances: tuple[Imbalance, ...]
    traffic: tuple[Flow, ...]
    clocks: tuple[Clock, ...]
    by: str
    breakdown: tuple[Share, ...]
    unused: dict[str, int]
    warnings: tuple[str, ...]
    folded_ops: tuple[OpRow, ...]  # with sizes merged to fit a screen
    totals: tuple[Total, ...] = ()
    windows: int = 1
    has_baseline: bool = False
    slowdowns: tuple[Slowdown, ...] = ()
    replay_error: float | None = None
    balanced_step_s: float | None = None
    best_step_s: float | None = None
    doubt: str | None = None
    processes: tuple[RankProcess, ...] = ()
    findings: tuple[Finding, ...] = ()  # those of `check`
    data_loading: DataLoading | None = None
    budget: tuple[BudgetPart, ...] = ()
    stage_budgets: tuple[StageBudget, ...] = ()
    pipeline: str | None = None
    budget_splits_waits: bool = True
    what_if: WhatIf | None = None
    step_kinds: tuple[StepKind, ...] = ()
    history: History | None = None
    worlds: tuple[World, ...] = ()  # the rest of the report is about the first
    iterations: int | None = None
    iteration_s: float | None = None
    attempts: tuple[AttemptRow, ...] = ()
    goodput: float | None = None
    repeated_hosts: tuple[str, ...] = ()
    steady_steps: int = 0  # whose ops are on record

    @property
    def idle_s(self) -> float:
        """Of a mean step."""
        return sum(each.time_s for each in self.budget if each.part == "idle")

    def against(self, bench: Bench) -> "Report":
        """Gives each op as a share of what the cluster reached."""

        def compared(row: OpRow) -> OpRow:
            alike = (
                row.backend.startswith(bench.backend) and row.bytes == row.min_bytes and row.bytes
            )
            reached = bench.busbw_at(row.op, row.bytes or 0) if alike else None
            share = (
                row.busbw_bytes_per_s.p50 / reached if reached and row.busbw_bytes_per_s else None
            )
            return dataclasses.replace(row, baseline_share=share)

        ops, warnings = tuple(map(compared, self.ops)), []
        if all(row.baseline_share is None for row in ops):
            warnings.append(
                f"The baseline, on {bench.backend}, has none of these ops at these sizes"
            )
        elif any(row.group_size != bench.world_size for row in ops if row.baseline_share):
            warnings.append(
                f"The baseline is of {bench.world_size:,} ranks: other groups may use other links"
            )
        return dataclasses.replace(
            self,
            ops=ops,
            folded_ops=tuple(map(compared, self.folded_ops)),
            warnings=(*self.warnings, *warnings),
            has_baseline=True,
        )

    def to_dict(self) -> dict[str, Any]:
        """What `commlens report --json` prints."""
        plain = dataclasses.replace(self, folded_ops=())
        result: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(plain))
        del result["folded_ops"], result["has_baseline"], result["steady_steps"]
        for row in result["ops"]:
            del row["min_bytes"]  # which only folding sets apart from `bytes`
            del row["steady_count"], row["steady_duration_s"], row["steady_exposed_s"]
            if not self.has_baseline:
                del row["baseline_share"]
        return result


def check_key(by: str) -> None:
    if by not in ("op", *KEYS):
        raise ValueError(f"by={by!r} is not op or one of {', '.join(KEYS)}")


def report_of(analysis: Pipeline, outcome: Outcome, by: str) -> Report:
    tables, summary, verdict = analysis.tables, outcome.summary, outcome.verdict
    steps = analysis.steps
    uses = _uses(analysis, summary)
    ops = summarise_ops(uses, summary)
    exchanges = exchanges_of(uses, analysis.parts)
    clocks = describe_clocks(analysis.arrays, summary.readings)
    unused = [(int(summary.unusable[why]), why.name.lower()) for why in Unusable]
    hidden = [each.hidden_share for each in tables.processes if each.hidden_share is not None]
    caveats = find_caveats(outcome.digest, uses, clocks, outcome.findings)
    step_figures = summarise_steps(summary, steps, uses["process_index"].n_unique())
    if step_figures:
        step_figures = dataclasses.replace(
            step_figures,
            microbatches=verdict.microbatches or step_figures.microbatches,
            slower_from=None if verdict.grows else step_figures.slower_from,
        )
    steady_steps = int(np.isin(steps.steady_numbers, summary.sums["steps"].keys["step"]).sum())
    report = Report(
        schema=SCHEMA,
        world_size=tables.world_size,
        ranks=tuple(process.rank for process in tables.processes),
        events=int(summary.unusable.sum()),
        dropped=tables.dropped,
        steps=step_figures,
        ops=ops,
        shared_busbw_bytes_per_s=shared_busbw(uses),
        hidden_share=float(np.mean(hidden)) if hidden else None,
        stragglers=verdict.stragglers,
        slow_steps=verdict.slow_steps,
        judged_steps=verdict.judged_steps,
        slow_groups=verdict.slow_groups,
        imbalances=find_imbalances(exchanges),
        traffic=find_traffic(uses, exchanges),
        clocks=clocks,
        by=by,
        breakdown=() if by == "op" else break_down(uses, summary, steps, steady_steps, by),
        unused={why: count for count, why in sorted(unused, reverse=True) if count},
        totals=find_totals(tables),
        windows=len(analysis.windows),
        slowdowns=verdict.slowdowns,
        replay_error=verdict.replay_error,
        balanced_step_s=verdict.balanced_step_s,
        best_step_s=verdict.best_step_s,
        doubt=verdict.doubt,
        processes=tables.rank_processes(),
        findings=outcome.findings,
        data_loading=verdict.data_loading,
        budget=verdict.budget.parts,
        stage_budgets=verdict.budget.stages,
        pipeline=verdict.budget.pipeline,
        budget_splits_waits=verdict.budget.splits_waits,
        what_if=verdict.what_if,
        step_kinds=verdict.step_kinds,
        history=find_history(tables, steps),
        steady_steps=steady_steps,
        warnings=(*tables.warnings, *caveats),
        folded_ops=summarise_ops(uses, summary, max_sizes=_SCREEN_SIZES)
        if len(ops) > SCREEN_ROWS
        else ops,
    )
    idle_s = steps.idle_s[steps.steady]
    return _with_idle(report, float(idle_s.mean())) if idle_s.any() and report.steps else report


def _with_idle(report: Report, idle_s: float) -> Report:
    """Puts the idle time back into each mean step. The figures of single steps stay without it."""
    assert report.steps and report.steps.mean_s is not None

    def longer(each: _T, *names: str) -> _T:
        known = {name: time_s for name in names if (time_s := getattr(each, name)) is not None}
        return dataclasses.replace(each, **{name: s + idle_s for name, s in known.items()})  # type: ignore[type-var]

    if what_if := report.what_if:
        changes = tuple(longer(each, "step_s") for each in what_if.changes)
        what_if = WhatIf(what_if.step_s + idle_s, changes)
    return dataclasses.replace(
        longer(report, "balanced_step_s", "best_step_s"),
        steps=longer(report.steps, "mean_s"),
        budget=with_idle_part(report.budget, idle_s),
        stage_budgets=tuple(
            dataclasses.replace(each, budget=with_idle_part(each.budget, idle_s))
            for each in report.stage_budgets
        ),
        slowdowns=tuple(longer(each, "expected_step_s") for each in report.slowdowns),
        stragglers=tuple(longer(each, "expected_step_s") for each in report.stragglers),
        what_if=what_if,
    )


def _uses(analysis: Pipeline, summary: Summary) -> pl.DataFrame:
    """The sums by process, call, peer and size, beside the fields of the call."""
    sums, calls = summary.sums["uses"], analysis.arrays.calls
    call = sums.keys["call"]
    hosts = pl.Series([each.host or None for each in analysis.tables.processes], dtype=pl.String)
    counts = pl.col(
        "events",
        "operations",
        "failed",
        "pending",
        "launch_only",
        "unsampled",
        "kernels_dropped",
        "^known_.*$",
    )
    return (
        sums.frame()
        .with_columns(
            counts.cast(pl.Int64),
            kind=calls.kind[call],
            host=hosts.gather(sums.keys["process_index"]),
        )
        .hstack(analysis.tables.calls.select(_CALL_FIELDS)[call])
    )
