"""Says where a job's step goes, and which scenarios would speed it up if they were fixed."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import polars as pl

from commlens.analysis.arrays import Floats
from commlens.analysis.chance import LEAST_STEPS
from commlens.analysis.idle.requests import may_serve, runs_backward
from commlens.analysis.ops.calls import RunArrays
from commlens.analysis.steps.run_steps import RunSteps
from commlens.analysis.timeline.phases import Phases
from commlens.analysis.whatif.budget import find_budget
from commlens.analysis.whatif.describing import slowdown_of
from commlens.analysis.whatif.findings import (
    DataLoading,
    ExcessWork,
    Slowdown,
    SlowStep,
    Straggler,
    Verdict,
)
from commlens.analysis.whatif.graph import StepGraph
from commlens.analysis.whatif.hypotheses import Hypothesis, predict
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.scenarios import SCENARIOS
from commlens.analysis.whatif.scenarios.growth import Growth
from commlens.analysis.whatif.significance import Gains
from commlens.analysis.whatif.simulator import Change
from commlens.analysis.whatif.step_kinds import find_step_kinds, marked_step_kinds
from commlens.analysis.whatif.unseen import doubt_from_stacks, without_waiters
from commlens.analysis.whatif.work_table import WorkTable
from commlens.errors import InputError
from commlens.tables.job import Tables
from commlens.wording import plural, ranks_text

MAX_REPLAY_ERROR = 0.1  # twice the error that a prediction is meant to have
_LEAST_MATCHED = 0.99  # of the ops, for an all-clear. A profile cuts a few off at its edges.
_NO_STEP = "no step is on record in full, with timed ops that can be matched across ranks"


def judge(
    tables: Tables,
    arrays: RunArrays,
    steps: RunSteps,
    phases: Phases,
    table: WorkTable,
    graphs: list[StepGraph],
    hypotheses: Sequence[Hypothesis],
) -> Verdict:
    """The graphs are those of the table's sample, one for each of its spans. They are used up."""
    verdict = Verdict(doubt=_NO_STEP if tables.world_size > 1 else None)
    if graphs:
        graph = StepGraph.concatenate(graphs)
        graphs.clear()
        model = StepModel(tables, arrays, phases, table, graph, has_steps=steps.found)
        if table.is_comparable:
            verdict = _slowdowns(tables, steps, model)
        elif verdict.doubt:
            verdict = Verdict(doubt="no op can be matched across ranks")
        if steps.found:
            verdict = _with_budget(verdict, steps, model, hypotheses)
        if steps.found and tables.step_kinds:
            kinds = marked_step_kinds(model, steps, tables.step_kinds)
            verdict = dataclasses.replace(verdict, step_kinds=kinds)
        elif steps.found and may_serve(tables) and not runs_backward(tables, steps.lead_process):
            verdict = dataclasses.replace(verdict, step_kinds=find_step_kinds(model, steps))
    if hypotheses and not verdict.what_if:
        raise InputError(f"no what-if can be replayed: {verdict.doubt or 'the job has one rank'}")
    return verdict


def _with_budget(
    verdict: Verdict, steps: RunSteps, model: StepModel, hypotheses: Sequence[Hypothesis]
) -> Verdict:
    step_s, between_s = float(steps.lengths_s[steps.steady].mean()), steps.between_s[steps.steady]
    if step_s <= 0:
        return verdict
    is_understood = verdict.best_step_s is not None
    pipeline = model.pipeline if is_understood else None
    between = pl.DataFrame({"step": steps.steady_numbers, "between_s": between_s})
    return dataclasses.replace(
        verdict,
        budget=find_budget(model, pipeline, step_s, between),
        microbatches=pipeline.microbatches if pipeline else None,
        what_if=predict(model, pipeline, hypotheses, step_s, float(between_s.mean()))
        if hypotheses and is_understood
        else None,
    )


def _slowdowns(tables: Tables, steps: RunSteps, model: StepModel) -> Verdict:
    table, recorded_s = model.table, model.simulator.recorded_s
    [replayed_s] = model.simulator.step_s([Change()]).tolist()
    error = abs(replayed_s / recorded_s - 1) if recorded_s > 0 else np.nan
    if np.isnan(error):
        return Verdict(doubt="its ops wait for each other in a circle, so it can't be replayed")
    if error > MAX_REPLAY_ERROR:
        off = f"a replay of it is {error:.0%} off, so its waits are not understood"
        return Verdict(replay_error=error, doubt=off)

    scenarios = [scenario for find in SCENARIOS.values() for scenario in find(model)]
    gains = Gains(model.simulator, scenarios)
    # Without steps, the run counts as one.
    whole_s = float(steps.lengths_s[steps.steady].mean() if steps.found else table.step_s.sum())
    predicts, unseen_ranks = steps.found and model.has_all_ranks, tables.unseen_ranks
    found = []
    for index, gain in gains.significant.items():
        scenario = without_waiters(scenarios[index], model, unseen_ranks)
        found.append((scenario, slowdown_of(scenario, model, gain, whole_s, predicts=predicts)))
    uneven = frozenset(index for index in gains.significant if scenarios[index].balances)
    [balanced] = gains.of([uneven])
    named_s = sum((_named_excess_s(each, model) for each, _ in found), np.zeros(table.work_s.shape))

    doubt = _doubt(tables, steps, model)
    if ways := tables.unseen_ways(tables.processes):
        uses = "uses" if len(unseen_ranks) == 1 else "use"
        unseen = f"{ranks_text(unseen_ranks)} also {uses} {', '.join(ways)}"
        unseen += ", in which a wait is not recorded and looks like compute"
        doubt = f"{doubt}; and {unseen}" if doubt else unseen
    elif not doubt and not uneven:
        doubt = doubt_from_stacks(model)
    verdict = Verdict(
        slowdowns=tuple(slowdown for _, slowdown in found),
        stragglers=_stragglers(found, model),
        slow_groups=tuple(group for scenario, _ in found for group in scenario.slow_groups),
        judged_steps=len(table.steps) if steps.found else 1,
        replay_error=error,
        balanced_step_s=whole_s * (1 - balanced) if predicts else None,
        best_step_s=whole_s * (1 - gains.total) if predicts else None,
        doubt=doubt,
        grows=any(isinstance(scenario, Growth) for scenario, _ in found),
    )
    if not steps.found:
        return verdict
    return dataclasses.replace(
        verdict,
        slow_steps=_slow_steps(named_s, model),
        data_loading=_data_loading(verdict.slowdowns, whole_s),
        excess=ExcessWork(
            steps=table.steps,
            ranks=model.ranks,
            seconds=np.maximum(model.excess_s, named_s),
            mean_work_s=whole_s * _work_shares(model),
            mean_step_s=whole_s,
            role=model.peers.role,
            stage=model.peers.stage,
        ),
    )


def _work_shares(model: StepModel) -> Floats:
    """By rank, the share of its time in which it computes.

    Ranks end a step at different times, so over a few steps one rank's can be longer than the
    job's. Like the budget, the page therefore gives shares of the job's step.
    """
    graph, sample = model.graph, model.sample
    weight = sample.weight[sample.steps.searchsorted(graph.step)]
    work_s, elapsed_s = (
        np.bincount(model.rank_index, weight * each, len(model.ranks))
        for each in (graph.work_s, graph.until - graph.free_since)
    )
    return np.asarray(work_s / elapsed_s.clip(1e-12))


def _doubt(tables: Tables, steps: RunSteps, model: StepModel) -> str | None:
    """Why the record may not show all slowdowns."""
    if tables.absent_ranks:
        return "some ranks have no record"
    if len(model.ranks) < tables.world_size:
        return "some ranks run ops in too few steps to be compared"
    if model.graph.matched[model.graph.launches].mean() < _LEAST_MATCHED:
        return "some ops can't be matched across ranks"
    if not steps.found:
        return f"no steps were found; {tables.advice.marking_steps}"
    if not steps.sure:
        return f"the steps are only a guess from the ops; {tables.advice.marking_steps}"
    if len(model.table.steps) < LEAST_STEPS:
        return f"only {plural(len(model.table.steps), 'step')} could be judged"
    return None


def _data_loading(slowdowns: Sequence[Slowdown], step_s: float) -> DataLoading | None:
    shared = [each for each in slowdowns if each.kind == "overhead"]
    loading = [
        (each, each.causes[0]) for each in shared if each.causes and each.causes[0].cause == "data"
    ]
    if not loading:
        return None
    (first, cause), time_s = loading[0], sum(each.cost_s for each, _ in loading)
    return DataLoading(
        time_s, time_s / step_s, cause.site, cause.function, first.message, first.advice
    )


def _named_excess_s(scenario: Scenario, model: StepModel) -> Floats:
    if scenario.excess_s is None:
        return np.zeros(model.excess_s.shape)
    return scenario.excess_s * ~np.isin(np.arange(len(model.ranks)), scenario.may_be_waiting)


def _stragglers(
    found: Sequence[tuple[Scenario, Slowdown]], model: StepModel
) -> tuple[Straggler, ...]:
    """A rank that two slowdowns name has the row of the costlier."""
    rows: dict[int, Straggler] = {}
    for scenario, slowdown in found:
        if scenario.excess_s is None:
            continue
        for rank_index in scenario.rank_indices.tolist():
            excess_s = scenario.excess_s[:, rank_index]
            straggler = Straggler(
                rank=int(model.ranks[rank_index]),
                delay_s=float(excess_s.sum()),
                site=slowdown.site,
                op=slowdown.op,
                group=slowdown.group,
                steps=tuple(model.table.steps[excess_s != 0].tolist()) if model.has_steps else (),
                expected_step_s=slowdown.expected_step_s,
                estimated=bool(model.graph.estimated[scenario.launch]),
                user_site=slowdown.user_site,
            )
            rows.setdefault(rank_index, straggler)
    return tuple(sorted(rows.values(), key=lambda straggler: -straggler.delay_s))


def _slow_steps(excess_s: Floats, model: StepModel) -> tuple[SlowStep, ...]:
    columns = model.table.steps, model.ranks[excess_s.argmax(axis=1)], excess_s.max(axis=1)
    rows = zip(*(each.tolist() for each in columns), strict=True)
    return tuple(SlowStep(*row) for row in rows if row[2] > 0)
