"""Replays a job with each suspect mended, and keeps those whose mending would speed it up."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from commlens.analysis.arrays import Floats
from commlens.analysis.ops.calls import RunArrays
from commlens.analysis.steps.run_steps import RunSteps
from commlens.analysis.whatif.contrasts import Contrast, spans_of
from commlens.analysis.whatif.findings import (
    Evidence,
    ExcessWork,
    Slowdown,
    SlowGroup,
    SlowStep,
    Straggler,
    Verdict,
)
from commlens.analysis.whatif.gains import Gains
from commlens.analysis.whatif.graph import Graph
from commlens.analysis.whatif.links import find_link
from commlens.analysis.whatif.replay import Replay
from commlens.analysis.whatif.roles import Roles
from commlens.analysis.whatif.sampling import Sample
from commlens.analysis.whatif.sentences import Context, describe
from commlens.analysis.whatif.step_stats import WorkTable
from commlens.analysis.whatif.stretches import Stretches
from commlens.analysis.whatif.suspects import Suspect
from commlens.analysis.whatif.transfers import Transfers
from commlens.analysis.whatif.uneven_work import UnevenWork
from commlens.record.purposes import call_text
from commlens.tables.job import Tables
from commlens.wording import plural

MAX_REPLAY_ERROR = 0.1
_LEAST_STEPS = 3  # for an all-clear


class Model:
    """A job's steps, and the sample of them that is replayed."""

    def __init__(
        self, tables: Tables, arrays: RunArrays, steps: RunSteps, table: WorkTable
    ) -> None:
        self._tables, self._arrays, self._steps, self._table = tables, arrays, steps, table
        self._ranks = arrays.ranks[table.process_indices]
        self._hosts = np.array([process.host for process in tables.processes])[
            table.process_indices
        ]

    def judge(self, graph: Graph | None, sample: Sample) -> tuple[Verdict, Evidence]:
        table, steps = self._table, self._steps
        if graph is None:
            doubt = "no step is on record in full, with timed ops that can be matched across ranks"
            return Verdict(doubt=doubt if self._tables.world_size > 1 else None), Evidence()
        launched = graph.filter("launches")["matched"]
        partial = bool(self._tables.absent_ranks) or launched.sum() < 0.99 * len(launched)
        roles = Roles(table, graph, self._arrays)
        stretches = Stretches(graph, table, roles, self._arrays.calls)
        work = UnevenWork(table, roles, stretches, has_steps=steps.found)
        suspects = list(self._suspects(work, graph))

        replay = Replay(graph, sample)
        gains = Gains(replay, suspects)
        error = gains.unchanged_s / replay.recorded_s - 1 if replay.recorded_s > 0 else np.nan
        if not abs(error) <= MAX_REPLAY_ERROR:
            doubt = "its ops wait for each other in a circle, so it can't be replayed"
            if not np.isnan(error):
                doubt = f"a replay of it is {abs(error):.0%} off, so its waits are not understood"
            return Verdict(
                replay_error=None if np.isnan(error) else abs(error), doubt=doubt
            ), Evidence()

        # Without steps, the run counts as one.
        whole_s = float(steps.lengths_s[steps.steady].mean() if steps.found else table.step_s.sum())
        predicts = steps.found and not self._tables.absent_ranks
        found = []
        for index in gains.kept:
            costs_s = whole_s * gains.alone[index], whole_s * gains.last[index]
            slowdown = self._slowdown(
                suspects[index], graph, *costs_s, whole_s if predicts else None
            )
            found.append((suspects[index], slowdown))
        named = (each.excess_s for each, _ in found if each.excess_s is not None)
        named_s = sum(named, np.zeros(table.work_s.shape))
        everything = Contrast(stretches.column >= 0, stretches.column < 0)
        evidence = Evidence(
            [each.contrast and spans_of(graph, stretches, each.contrast) for each, _ in found],
            spans_of(graph, stretches, everything) if steps.found else None,
            len(sample.steps),
            float(table.step_s[table.steps.searchsorted(sample.steps)].mean()),
        )
        verdict = Verdict(
            slowdowns=tuple(slowdown for _, slowdown in found),
            stragglers=self._stragglers(found, graph),
            slow_steps=self._slow_steps(named_s),
            slow_groups=tuple(self._slow_groups([suspect for suspect, _ in found], graph)),
            judged_steps=len(table.steps) if steps.found else 1,
            replay_error=abs(error),
            balanced_step_s=whole_s * (1 - gains.balanced) if predicts else None,
            best_step_s=whole_s * (1 - gains.best) if predicts else None,
            doubt=self._doubt(partial=partial),
            excess=ExcessWork(
                table.steps,
                self._ranks,
                np.maximum(work.excess_s, named_s),
                table.work_s.mean(axis=0),
                float(table.step_s.mean()),
                roles.role,
                roles.stage,
            )
            if steps.found
            else None,
        )
        return verdict, evidence

    def _suspects(self, work: UnevenWork, graph: Graph) -> Iterator[Suspect]:
        """With ranks absent, a transfer can't be told from a wait for one of them."""
        yield from work.suspects(all_ranks=not self._tables.absent_ranks)
        if not self._tables.absent_ranks:
            hosts = np.unique(self._hosts, return_inverse=True)[1]
            yield from find_link(graph, self._table, self._arrays.calls, hosts)
            if self._steps.found:
                yield from Transfers(graph, self._table, self._arrays.calls).suspects()

    def _doubt(self, *, partial: bool) -> str | None:
        if self._tables.absent_ranks:
            return "some ranks have no record"
        if len(self._ranks) < self._tables.world_size:
            return "some ranks run ops in too few steps to be compared"
        if partial:
            return "some ops can't be matched across ranks"
        if not self._steps.found:
            return f"no steps were found; {self._tables.advice.marking_steps}"
        if not self._steps.sure:
            return f"the steps are only a guess from the ops; {self._tables.advice.marking_steps}"
        if len(self._table.steps) < _LEAST_STEPS:
            return f"only {plural(len(self._table.steps), 'step')} could be judged"
        return None

    def _call(self, graph: Graph, action: int) -> dict[str, Any]:
        return self._tables.calls.row(graph["call"][action], named=True)

    def _slowdown(
        self, suspect: Suspect, graph: Graph, cost_s: float, last_s: float, step_s: float | None
    ) -> Slowdown:
        judged = self._table.steps.tolist() if self._steps.found else []
        hosts = sorted(set(self._hosts[suspect.columns].tolist()) - {""})
        cost_s, call = max(float(cost_s), 0), self._call(graph, suspect.action)
        slowdown = Slowdown(
            suspect.kind,
            tuple(self._ranks[suspect.columns].tolist()),
            tuple(hosts),
            tuple(self._table.steps[suspect.rows].tolist()) if judged else (),
            cost_s,
            max(float(last_s), 0),
            step_s and step_s - cost_s,
            **{
                name: call[name]
                for name in ("op", "group", "site", "user_site", "purpose", "module")
            },
        )
        on_hosts = int(np.isin(self._hosts, hosts).sum())
        context = Context(
            op=call_text(call["op"], call["purpose"], call["module"], call["where"]),
            judged=judged,
            whole_hosts=1 < len(suspect.columns) == on_hosts < len(self._hosts),
            hosts=len(np.unique(self._hosts)),
            partial=bool(self._tables.absent_ranks),
            size_bytes=size if (size := graph["bytes"][suspect.action]) >= 0 else None,
        )
        message, advice = describe(slowdown, suspect, context)
        return dataclasses.replace(slowdown, message=message, advice=advice)

    def _stragglers(
        self, found: Sequence[tuple[Suspect, Slowdown]], graph: Graph
    ) -> tuple[Straggler, ...]:
        """A rank that two slowdowns name has the row of the costlier."""
        rows: dict[int, Straggler] = {}
        for suspect, slowdown in found:
            if suspect.excess_s is None:
                continue
            for column in suspect.columns.tolist():
                excess_s = suspect.excess_s[:, column]
                steps = self._table.steps[excess_s != 0].tolist() if self._steps.found else ()
                straggler = Straggler(
                    rank=int(self._ranks[column]),
                    delay_s=float(excess_s.sum()),
                    site=slowdown.site,
                    op=slowdown.op,
                    group=slowdown.group,
                    steps=tuple(steps),
                    expected_step_s=slowdown.expected_step_s,
                    estimated=graph["unseen"][suspect.action],
                    user_site=slowdown.user_site,
                )
                rows.setdefault(column, straggler)
        return tuple(sorted(rows.values(), key=lambda straggler: -straggler.delay_s))

    def _slow_steps(self, excess_s: Floats) -> tuple[SlowStep, ...]:
        if not self._steps.found:
            return ()
        columns = self._table.steps, self._ranks[excess_s.argmax(axis=1)], excess_s.max(axis=1)
        rows = zip(*(each.tolist() for each in columns), strict=True)
        return tuple(SlowStep(*row) for row in rows if row[2] > 0)

    def _slow_groups(self, suspects: Sequence[Suspect], graph: Graph) -> Iterator[SlowGroup]:
        for lane in (each for one in suspects if one.kind == "link" for each in one.detail):
            op, group = (self._call(graph, lane.action)[name] for name in ("op", "group"))
            ranks, size = tuple(self._ranks[lane.columns].tolist()), graph["bytes"][lane.action]
            delay_s = lane.extra_s * len(self._table.steps)
            yield SlowGroup(group, ranks, op, max(size, 0), lane.transfer_s, lane.like_s, delay_s)
