"""Decides when one world of a live job is diagnosed or analysed, and keeps the results.

Each snapshot reads the records' headers. The rest is read when it is needed and can be afforded:
the last steps of a job that moves, and whole records once a rank stands still or has ended.
"""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence

from commlens.analysis.hangs.findings import SILENT_FIELDS, Check, Finding
from commlens.analysis.job.waits import WorldCheck
from commlens.analysis.pipeline import Pipeline
from commlens.analysis.steps.pace import SlowerFrom
from commlens.monitor.alerts import AlertDeduplicator, Item, SlowerStep
from commlens.monitor.chore import Chore
from commlens.monitor.follower import Follower
from commlens.monitor.history import History
from commlens.monitor.pace import Pace
from commlens.monitor.status import LEAST_JUDGED, RECENT_STEPS, LiveStatus, status_of
from commlens.readers.records.file import Newest
from commlens.readers.records.reader import share_of
from commlens.tables.process import Process, ProcessState

SURE_AFTER_S = 2.0  # of a deadlock or mismatch, which no waiting would fix
_CHECKED_EVENTS = 2_000_000  # since the job may need this host's memory
_RECENT_EVENTS = 60_000  # of all ranks, which are analysed in well under a second
_LEAST_EVENTS = 200  # of each rank, from which its steps can be inferred
# Between two searches for silent faults: soon for a new job, and still timely after days.
_LEAST_SILENT_PAUSE_S, _MOST_SILENT_PAUSE_S = 1.0, 300.0
_LEAST_STEPS = 5  # that are read whatever it costs: enough to judge, and two that are cut


def is_for_good(finding: Finding) -> bool:
    """Whether it is a hang that no waiting would end."""
    is_sure = finding.kind in ("deadlock", "mismatch") and not finding.suspected
    return is_sure and bool(finding.held_up)


class WorldMonitor:
    """The diagnosis and the analysis of one world, which are forgotten when the job restarts."""

    def __init__(self, follower: Follower, stuck_after_s: float, share: float) -> None:
        self.follower, self._stuck_after_s = follower, stuck_after_s
        self._processes: tuple[Process, ...] = ()
        self.news, self.pace = AlertDeduplicator(), Pace()
        self.status: LiveStatus | None = None
        self.slower: SlowerStep | None = None
        self._diagnosis: Check | None = None
        self._silent: Check | None = None  # the last diagnosis of the job while it moved
        self._irregularities = self._noticed = 0
        self._silent_pause_s = _LEAST_SILENT_PAUSE_S
        self._searching = Chore(share / 4)
        self._checking, self._pacing = Chore(share / 2), Chore(share / 6)
        self._analysing = Chore(share / 2)
        # At the last diagnosis: the processes' states, and whether the job was stuck.
        self._checked: tuple[list[ProcessState], bool] | None = None
        self._analysed: object = None
        self._explained: SlowerFrom | None = None
        self._history = History()

    @property
    def world_check(self) -> WorldCheck | None:
        world, check = self.follower.world, self._latest_check
        is_joined = world.joined_as is not None
        return WorldCheck(world.name, is_joined, self._processes, check) if check else None

    @property
    def _latest_check(self) -> Check | None:
        """The last steps alone can show a mismatch, but not who waits for whom."""
        of_last_steps = self.status.check if self.status else None
        recent = of_last_steps or self._silent
        if self._diagnosis or not recent:
            return self._diagnosis
        # Only a search sees the optimizer's steps, and only it knows where a fault began.
        searched = self._silent.findings if self._silent else ()
        found = [each for each in searched if each.kind == "mismatch" and not each.held_up]
        fields = {*SILENT_FIELDS, *(each.field for each in found)}
        latest = of_last_steps.findings if of_last_steps else ()
        found += (each for each in latest if each.kind == "mismatch" and each.field not in fields)
        return dataclasses.replace(recent, findings=tuple(found), idle_s=None, stacks=None)

    def _search_for_silent_faults(self) -> None:
        """The pauses between searches grow. After the first minutes, one needs a reason."""
        follower, is_new = self.follower, self._silent_pause_s < _MOST_SILENT_PAUSE_S
        if (is_new or follower.irregularities != self._irregularities) and self._searching.is_due:
            # A fault counts until a search has begun after it, as other ranks may be a step behind.
            self._irregularities, self._noticed = self._noticed, follower.irregularities
            with self._searching.doing(least_pause_s=self._silent_pause_s):
                tables = follower.read(share_of(_RECENT_EVENTS, len(follower.files)))
                self._silent = Pipeline(tables).check(self._stuck_after_s)
            self._silent_pause_s = min(2 * self._silent_pause_s, _MOST_SILENT_PAUSE_S)

    def diagnose(self, *, forced: bool) -> None:
        follower, stuck_after_s = self.follower, self._stuck_after_s
        still_s, states = follower.still_s, list(follower.process_states)
        is_still = still_s >= max(min(SURE_AFTER_S, stuck_after_s), 1.25 * follower.period_s)
        if not (forced or is_still or any(state is not ProcessState.RUNNING for state in states)):
            self._diagnosis = self._checked = None
            self._search_for_silent_faults()
            return
        now = states, still_s >= stuck_after_s + follower.period_s
        # Whatever it costs, a job that has just become stuck or has ended is looked at.
        urgent = forced or (now != self._checked and (now[1] or not follower.goes_on))
        settled = now == self._checked and not is_still and not self._has_waits
        if urgent or (self._checking.is_due and not settled):
            with self._checking.doing(least_pause_s=min(still_s, stuck_after_s) / 8):
                tables = follower.read(share_of(_CHECKED_EVENTS, len(states)))
                self._diagnosis, self._checked = self._check(Pipeline(tables)), now
                self._processes = tables.processes

    @property
    def _has_waits(self) -> bool:
        findings = self._diagnosis.findings if self._diagnosis else ()
        return self.follower.goes_on and any(each.waited_s for each in findings)

    def _check(self, analysis: Pipeline) -> Check:
        """What no waiting would fix is found after `SURE_AFTER_S`, which may take a second pass."""
        timeline = analysis.diagnosed()
        check = analysis.check(self._stuck_after_s, timeline=timeline)
        is_all = self._stuck_after_s <= SURE_AFTER_S or not self.follower.goes_on
        # Once every rank has stood still for `stuck_after_s`, a shorter limit finds nothing more.
        if is_all or check.idle_s is not None or any(map(is_for_good, check.findings)):
            return check
        early = analysis.check(SURE_AFTER_S, timeline=timeline)
        sure = tuple(filter(is_for_good, early.findings))
        said = {each.message for each in sure}
        others = (each for each in check.findings if each.message not in said)
        return dataclasses.replace(check, findings=(*sure, *others))

    def analyse(self, others: Sequence[Follower], *, forced: bool) -> Iterator[Item]:
        follower, pace = self.follower, self.pace
        state = follower.events, list(follower.process_states)
        has_news = follower.goes_on or state != self._analysed
        is_due = forced or self.status is None or (has_news and self._analysing.is_due)
        # An analysis is filed under the newest step, so that must be known whatever it costs.
        if is_due or self._pacing.is_due:
            with self._pacing.doing():
                pace.catch_up(follower)
        slower = pace.lengths.slower
        is_new = slower is not None and slower is not self._explained
        self.slower, self._explained = self.slower if slower else None, slower
        if not (is_due or is_new):
            return
        step = pace.step or 0
        steps = min(step - slower.step + 1, RECENT_STEPS) if slower else RECENT_STEPS
        with self._analysing.doing():
            tables = follower.read(Newest(self._recent_events(), tail_only=True))
            leads = (each.read(Newest(_RECENT_EVENTS, tail_only=True), slice(1)) for each in others)
            tables = dataclasses.replace(tables, other_worlds=tuple(leads))
            stuck_after_s = None if self._diagnosis else self._stuck_after_s
            self.status = status = status_of(tables, stuck_after_s, max(steps, 1), step + 1)
        self._analysed = state
        if slower and is_new:
            self.slower = self._history.explain(slower, status)
            yield self.slower
        self._history.add(step + 1, status)
        if status.verdict.judged_steps >= LEAST_JUDGED:
            yield from self.news.of_slowdowns(status.verdict.slowdowns)

    def _recent_events(self) -> int:
        """Of each rank. Files that lag by different times have fewer steps in common."""
        ranks, per_step = len(self.follower.files), self.pace.events_per_step
        affordable = _RECENT_EVENTS // ranks
        if per_step is None:
            return max(affordable, _LEAST_EVENTS // 4)
        step_s = statistics.median(self.pace.lengths.recent_s(RECENT_STEPS) or [math.inf])
        behind = self.follower.period_s / step_s if step_s > 0 else 0
        wanted = max(per_step * (RECENT_STEPS + 3 + behind), _LEAST_EVENTS)
        needed = per_step * (_LEAST_STEPS + behind)
        return math.ceil(min(max(min(wanted, affordable), needed), _CHECKED_EVENTS / ranks))
