"""Simulates a job with each scenario fixed, and describes those that would speed it up."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from commlens.analysis.arrays import Floats
from commlens.analysis.causes.explanation import Explanation, explain, find_data_loading
from commlens.analysis.causes.probes import Activity
from commlens.analysis.causes.unseen import doubt_from_stacks, without_waiters
from commlens.analysis.chance import LEAST_STEPS
from commlens.analysis.ops.calls import RunArrays
from commlens.analysis.steps.run_steps import RunSteps
from commlens.analysis.timeline.phases import Phases
from commlens.analysis.whatif.contrasts import SlowVsBaseline
from commlens.analysis.whatif.findings import ExcessWork, Slowdown, SlowStep, Straggler, Verdict
from commlens.analysis.whatif.graph import StepGraph
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.sampling import choose_sample
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.scenarios import SCENARIOS
from commlens.analysis.whatif.significance import Gains
from commlens.analysis.whatif.simulator import StepSimulator
from commlens.analysis.whatif.wording import Wording
from commlens.analysis.whatif.work_table import WorkTable
from commlens.record.purposes import call_text
from commlens.tables.job import Tables
from commlens.wording import plural, ranks_text, time_text

MAX_REPLAY_ERROR = 0.1  # twice the error that a prediction is meant to have
_LEAST_MATCHED = 0.99  # of the ops, for an all-clear. A profile cuts a few off at its edges.
_NO_STEP = "no step is on record in full, with timed ops that can be matched across ranks"
_OP_FIELDS = ("op", "group", "site", "user_site", "purpose", "module")


def judge(
    tables: Tables,
    arrays: RunArrays,
    steps: RunSteps,
    phases: Phases,
    table: WorkTable,
    graphs: list[StepGraph],
) -> Verdict:
    """The graphs are those of the table's sample, one for each of its spans. They are used up."""
    if not graphs:
        return Verdict(doubt=_NO_STEP if tables.world_size > 1 else None)
    graph, sample = StepGraph.concatenate(graphs), choose_sample(table)
    graphs.clear()
    model = StepModel(tables, arrays, table, graph, has_steps=steps.found)
    scenarios = [scenario for find in SCENARIOS.values() for scenario in find(model)]
    simulator = StepSimulator(graph, sample)
    gains = Gains(simulator, scenarios)
    error = (
        abs(gains.unchanged_s / simulator.recorded_s - 1) if simulator.recorded_s > 0 else np.nan
    )
    if np.isnan(error):
        return Verdict(doubt="its ops wait for each other in a circle, so it can't be replayed")
    if error > MAX_REPLAY_ERROR:
        off = f"a replay of it is {error:.0%} off, so its waits are not understood"
        return Verdict(replay_error=error, doubt=off)

    # Without steps, the run counts as one.
    whole_s = float(steps.lengths_s[steps.steady].mean() if steps.found else table.step_s.sum())
    predicts = steps.found and model.has_all_ranks
    activity, unseen_ranks = Activity(tables, phases), tables.unseen_ranks
    found = []
    for index in gains.significant:
        scenario = without_waiters(scenarios[index], model, activity, unseen_ranks)
        cost_s, last_s = (max(whole_s * each[index], 0) for each in (gains.alone, gains.last))
        slowdown = _slowdown(
            scenario, model, cost_s, last_s, whole_s - cost_s if predicts else None
        )
        found.append((scenario, _described(slowdown, scenario, model, activity)))
    of_compute = frozenset(index for index in gains.significant if scenarios[index].contrast)
    balanced, best = gains.of([of_compute, frozenset(gains.significant)])
    named_s = sum((_named_excess_s(each, model) for each, _ in found), np.zeros(table.work_s.shape))

    doubt = _doubt(tables, steps, model)
    if ways := tables.unseen_ways(tables.processes):
        uses = "uses" if len(unseen_ranks) == 1 else "use"
        unseen = f"{ranks_text(unseen_ranks)} also {uses} {', '.join(ways)}"
        unseen += ", in which a wait is not recorded and looks like compute"
        doubt = f"{doubt}; and {unseen}" if doubt else unseen
    elif not doubt and not of_compute:
        doubt = doubt_from_stacks(model, activity)
    verdict = Verdict(
        slowdowns=tuple(slowdown for _, slowdown in found),
        stragglers=_stragglers(found, model),
        slow_groups=tuple(group for scenario, _ in found for group in scenario.slow_groups),
        judged_steps=len(table.steps) if steps.found else 1,
        replay_error=error,
        balanced_step_s=whole_s * (1 - balanced) if predicts else None,
        best_step_s=whole_s * (1 - best) if predicts else None,
        doubt=doubt,
    )
    if not steps.found:
        return verdict
    everything = np.ones(len(model.segments), np.bool_)
    all_work = SlowVsBaseline(everything, ~everything).spans(graph, model.segments)
    sampled_s = float(table.step_s[table.steps.searchsorted(sample.steps)].mean())
    return dataclasses.replace(
        verdict,
        slow_steps=_slow_steps(named_s, model),
        data_loading=find_data_loading(all_work, activity, len(sample.steps), sampled_s),
        excess=ExcessWork(
            steps=table.steps,
            ranks=model.ranks,
            seconds=np.maximum(model.excess_s, named_s),
            mean_work_s=table.work_s.mean(axis=0),
            mean_step_s=float(table.step_s.mean()),
            role=model.peers.role,
            stage=model.peers.stage,
        ),
    )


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


def _slowdown(
    scenario: Scenario, model: StepModel, cost_s: float, last_s: float, expected_s: float | None
) -> Slowdown:
    call = model.call_of(scenario.launch)
    return Slowdown(
        kind=scenario.kind,
        ranks=tuple(model.ranks[scenario.rank_indices].tolist()),
        hosts=tuple(sorted(set(model.hosts[scenario.rank_indices].tolist()) - {""})),
        steps=tuple(model.table.steps[scenario.step_indices].tolist()) if model.has_steps else (),
        cost_s=cost_s,
        cost_once_others_mended_s=last_s,
        expected_step_s=expected_s,
        is_upper_bound=scenario.is_upper_bound or not model.has_all_ranks,
        title=scenario.title,
        **{name: call[name] for name in _OP_FIELDS},
    )


def _described(
    slowdown: Slowdown, scenario: Scenario, model: StepModel, activity: Activity
) -> Slowdown:
    """Adds its causes and its sentences."""
    why = Explanation()
    if scenario.contrast:
        why = explain(scenario.contrast.spans(model.graph, model.segments), activity)
    # Where it is not known which of the late ranks is the slow one, the sentence is of them all.
    late = scenario.rank_indices if slowdown.ranks else scenario.may_be_waiting
    hosts, all_hosts = np.unique(model.hosts[late]), np.unique(model.hosts)
    call, size_bytes = model.call_of(scenario.launch), int(model.graph.bytes[scenario.launch])
    words = Wording(
        ranks=model.ranks[late].tolist(),
        hosts=[host for host in hosts.tolist() if host],
        whole_hosts=1 < len(late) == int(np.isin(model.hosts, hosts).sum()) < len(model.hosts),
        job_has_hosts=len(all_hosts) > 1,
        steps=slowdown.steps,
        judged=model.table.steps.tolist() if model.has_steps else [],
        op=call_text(call["op"], call["purpose"], call["module"], call["where"]),
        size_bytes=size_bytes if size_bytes >= 0 else None,
        cause=why.main_kind,
        cause_fix=why.fix,
    )
    summary = f"{scenario.title}: {scenario.describe(words)}. "
    summary += _cost_text(slowdown, words)
    if len(scenario.may_be_waiting):
        waiters = ranks_text(model.ranks[scenario.may_be_waiting].tolist())
        who = f"{waiters.capitalize()} may be" if slowdown.ranks else "All but one of them may be"
        summary += f" {who} only waiting, in communication that is not recorded."
    return dataclasses.replace(
        slowdown,
        causes=why.causes,
        summary=summary,
        explanation=why.text,
        message=" ".join(filter(None, [summary, why.text])),
        advice=scenario.advise(words),
    )


def _cost_text(slowdown: Slowdown, words: Wording) -> str:
    is_hidden = slowdown.cost_s < slowdown.cost_once_others_mended_s / 2
    cost = time_text(slowdown.cost_once_others_mended_s if is_hidden else slowdown.cost_s)
    unit = "per step" if words.judged else "in all"
    if len(words.judged) == 1:
        unit = "of that step"
    elif len(words.steps) < len(words.judged):
        unit = "per step on average"
    bound = "up to " * slowdown.is_upper_bound
    return f"That costs {bound}{cost} {unit}{' once the rest is fixed' * is_hidden}."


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
