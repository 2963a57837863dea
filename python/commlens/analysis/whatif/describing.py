"""Makes a `Slowdown` of a scenario: its figures, its causes, its sentences and its advice."""

import numpy as np
import polars as pl

from commlens.analysis.whatif.advice import PURPOSE, advice_for
from commlens.analysis.whatif.findings import Slowdown
from commlens.analysis.whatif.model import StepModel
from commlens.analysis.whatif.scenario import Scenario
from commlens.analysis.whatif.significance import MIN_GAIN, Gain
from commlens.analysis.whatif.wording import Wording
from commlens.record.purposes import call_text
from commlens.wording import ranks_text, time_text

_OP_FIELDS = ("op", "group", "site", "user_site", "purpose", "module")


def slowdown_of(
    scenario: Scenario, model: StepModel, gain: Gain, whole_s: float, *, predicts: bool
) -> Slowdown:
    """`whole_s` is the mean step, of which the gains are shares."""
    call, why = model.call_of(scenario.launch), scenario.explain(model)
    gain = Gain(*(max(whole_s * share, 0) for share in gain))
    is_upper_bound = scenario.is_upper_bound or not model.has_all_ranks
    words = _wording(scenario, model, why.main_kind)
    summary = f"{scenario.title}: {scenario.describe(words)}. "
    summary += _gain_text(gain, words, whole_s, is_upper_bound=is_upper_bound)
    if len(scenario.may_be_waiting):
        waiters = ranks_text(model.ranks[scenario.may_be_waiting].tolist()).capitalize()
        who = waiters if len(scenario.rank_indices) else "All but one of them"
        summary += f" {who} may be only waiting, in communication that is not recorded."

    purpose = scenario.purpose or _purpose(scenario, model)
    row = advice_for(scenario.kind, purpose, why.main_kind, scenario.cause)
    if scenario.remedy and gain.of_remedy < MIN_GAIN * whole_s:
        row = None
    facts = {"gain": f"about {time_text(gain.of_remedy)}", "workers": "", **scenario.facts}
    hosts = set(model.hosts[scenario.rank_indices].tolist()) - {""}
    return Slowdown(
        kind=scenario.kind,
        ranks=tuple(model.ranks[scenario.rank_indices].tolist()),
        hosts=tuple(sorted(hosts)) if scenario.names_hosts else (),
        steps=tuple(words.steps),
        gain_s=gain.in_order,
        cost_s=gain.alone,
        cost_once_others_mended_s=gain.last,
        expected_step_s=whole_s - gain.alone if predicts else None,
        is_upper_bound=is_upper_bound,
        title=scenario.title,
        bottleneck=scenario.name_bottleneck(words),
        summary=summary,
        causes=why.causes,
        explanation=why.text,
        message=" ".join(filter(None, [summary, why.text])),
        advice=row.text.format_map(facts) if row else "",
        advice_name=row and row.name,
        advice_gain_s=gain.of_remedy if row else None,
        **{name: call[name] for name in _OP_FIELDS},
    )


def _purpose(scenario: Scenario, model: StepModel) -> str | None:
    """The op's, as the table of advice has it."""
    graph, launch = model.graph, scenario.launch
    fields = model.call_fields[int(graph.call[launch])]
    purpose, has_stack = fields.select(PURPOSE, pl.col("stack_id").is_not_null()).row(0)
    # Only DDP's wait on a future is seen, also where a comm hook of the user's launches the op.
    is_ddp = graph.bucket[launch] and not (graph.estimated[launch] and has_stack)
    return "ddp_bucket" if is_ddp and model.calls.waits_seen[graph.call[launch]] else purpose


def _wording(scenario: Scenario, model: StepModel, cause: str | None) -> Wording:
    # Where it is not known which of the late ranks is the slow one, the sentence is of them all.
    late = scenario.rank_indices if len(scenario.rank_indices) else scenario.may_be_waiting
    hosts, all_hosts = np.unique(model.hosts[late]), np.unique(model.hosts)
    call, size_bytes = model.call_of(scenario.launch), int(model.graph.bytes[scenario.launch])
    return Wording(
        ranks=model.ranks[late].tolist(),
        hosts=[host for host in hosts.tolist() if host],
        whole_hosts=1 < len(late) == int(np.isin(model.hosts, hosts).sum()) < len(model.hosts),
        job_has_hosts=len(all_hosts) > 1,
        steps=model.table.steps[scenario.step_indices].tolist() if model.has_steps else [],
        judged=model.table.steps.tolist() if model.has_steps else [],
        op=call_text(call["op"], call["purpose"], call["module"], call["where"]),
        size_bytes=size_bytes if size_bytes >= 0 else None,
        cause=cause,
    )


def _gain_text(gain: Gain, words: Wording, whole_s: float, *, is_upper_bound: bool) -> str:
    unit = "per step" if words.judged else "in all"
    if len(words.judged) == 1:
        unit = "in that step"
    elif len(words.steps) < len(words.judged):
        unit = "per step on average"
    amount = f"{'up to ' * is_upper_bound}{time_text(gain.in_order)} {unit}"
    if abs(gain.in_order - gain.alone) >= MIN_GAIN * whole_s:
        return f"With those above fixed, fixing it gains {amount}."
    hidden = ", as a slowdown below hides the rest" * (gain.last > 2 * gain.in_order)
    return f"Fixing it gains {amount}{hidden}."
