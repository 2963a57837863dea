"""Follows a live job for `top`, `watch` and `run`, within a share of one core.

Each snapshot reads the records' headers. The rest is read when it is needed and can be afforded:
the last steps of a job that moves, and whole records once a rank stands still or has ended.
"""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from commlens.analysis.hangs.findings import Check, Finding
from commlens.analysis.pipeline import Pipeline
from commlens.analysis.steps.pace import SlowerFrom
from commlens.errors import InputError, warn
from commlens.monitor.alerts import AlertDeduplicator, Item, SlowerStep
from commlens.monitor.follower import Follower
from commlens.monitor.history import History
from commlens.monitor.pace import Pace
from commlens.monitor.status import LEAST_JUDGED, RECENT_STEPS, LiveStatus, status_of
from commlens.readers.records.file import Newest
from commlens.readers.records.reader import share_of
from commlens.tables.process import ProcessState

SURE_AFTER_S = 2.0  # of a deadlock or mismatch, which no waiting would fix
_CHECKED_EVENTS = 2_000_000  # since the job may need this host's memory
_RECENT_EVENTS = 60_000  # of all ranks, which are analysed in well under a second
_LEAST_EVENTS = 200  # of each rank, from which its steps can be inferred
_LEAST_STEPS = 5  # that are read whatever it costs: enough to judge, and two that are cut


@dataclass(frozen=True)
class Snapshot:
    """What is known of a live job at one moment."""

    attempt: int  # counts those that were followed
    world_size: int
    states: dict[ProcessState, int]
    still_s: float  # the longest that a live rank has been seen to launch no op
    step: int | None  # the last that has ended
    step_s: float | None  # the median of the last steps
    check: Check | None  # None until there has been a reason for one
    status: LiveStatus | None  # as of its last analysis
    slower: SlowerStep | None
    news: tuple[Item, ...]
    hang: Finding | None  # one that ranks are held up by, for good or for too long

    @property
    def hangs_for_good(self) -> bool:
        """Sure findings come first, so `hang` is one if there is any."""
        return self.hang is not None and not self.hang.suspected

    @property
    def goes_on(self) -> bool:
        return ProcessState.RUNNING in self.states or ProcessState.STOPPED in self.states

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.check.findings if self.check else ()


class _Chore:
    """Work that is followed by enough of a pause to keep it to a share of a core."""

    def __init__(self, share: float) -> None:
        self._share, self.due_s = share, -math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.due_s

    @contextlib.contextmanager
    def doing(self, least_pause_s: float = 0) -> Iterator[None]:
        began_s = time.process_time()
        try:
            yield
        finally:
            spent_s = time.process_time() - began_s
            self.due_s = time.monotonic() + max(spent_s * (1 / self._share - 1), least_pause_s)


class Monitor:
    """Takes snapshots of the job in a directory, within a `share` of one core."""

    def __init__(
        self,
        directory: Path,
        stuck_after_s: float,
        *,
        share: float,
        analyses: bool = True,
        run_id: str | None = None,
    ) -> None:
        """Without `analyses` it only looks for hangs and deaths. `run_id` is as for `Follower`."""
        self.follower = Follower(directory, run_id)
        self._stuck_after_s, self._share, self._analyses = stuck_after_s, share, analyses
        self._refreshing = _Chore(share / 3)
        self._attempt: _Attempt | None = None
        self._has_warned = False

    def pause_s(self, interval_s: float) -> float:
        """How long to wait before the next snapshot."""
        return max(interval_s, self._refreshing.due_s - time.monotonic())

    def look(self, *, thorough: bool = False, suspended: bool = False) -> Snapshot:
        """Raises `InputError` while there is no job. A `thorough` look spares no time.

        `suspended` is as for `Follower.refresh`.
        """
        follower = self.follower
        with self._refreshing.doing():
            follower.refresh(patient=thorough, suspended=suspended)
        if self._attempt is None or self._attempt.number != follower.attempt:
            self._attempt = _Attempt(follower, self._stuck_after_s, self._share)
        attempt = self._attempt
        attempt.diagnose(forced=thorough)
        news: list[Item] = []
        try:
            news += attempt.analyse(forced=thorough) if self._analyses else ()
        except Exception as error:  # a hang must still be seen
            if thorough:
                raise
            if not self._has_warned and not isinstance(error, InputError):
                self._has_warned = True
                warn(f"the job's last steps could not be analysed: {error!a}")
        check, recent_s = attempt.check, attempt.pace.lengths.recent_s(RECENT_STEPS)
        findings = check.findings if check else ()
        return Snapshot(
            attempt=follower.attempt,
            world_size=follower.world_size,
            states=follower.states,
            still_s=follower.still_s,
            step=attempt.pace.step,
            step_s=statistics.median(recent_s) if recent_s else None,
            check=check,
            status=attempt.status,
            slower=attempt.slower,
            news=(*attempt.news.of_findings(findings), *news),
            hang=next(filter(self._is_hang, findings), None) if follower.goes_on else None,
        )

    def is_overdue(self) -> bool:
        """Whether a finding's ranks have made no progress for as long as makes an op stuck.

        That takes time, however sure the finding is, and a diagnosis that is made at this moment.
        Ranks that wait for others which are still at work, in a group of their own, don't count.
        """
        attempt, follower = self._attempt, self.follower

        def seems_so() -> bool:
            findings = attempt.check.findings if attempt and attempt.check else ()
            return any(
                min(each.waited_s or 0, follower.idle_s(each.held_up)) >= self._stuck_after_s
                and not follower.has_launched(
                    each.ranks + each.may_wait_unseen, self._stuck_after_s
                )
                for each in findings
            )

        if attempt is None or follower.may_be_mixed or not seems_so():
            return False
        follower.refresh()
        attempt.diagnose(forced=True)
        return attempt.number == follower.attempt and seems_so()

    def _is_hang(self, finding: Finding) -> bool:
        limit_s = min(self._stuck_after_s, SURE_AFTER_S if _is_for_good(finding) else math.inf)
        return bool(finding.held_up) and (finding.waited_s or 0) >= limit_s


def _is_for_good(finding: Finding) -> bool:
    is_sure = finding.kind in ("deadlock", "mismatch") and not finding.suspected
    return is_sure and bool(finding.held_up)


class _Attempt:
    """All that is forgotten when the job restarts."""

    def __init__(self, follower: Follower, stuck_after_s: float, share: float) -> None:
        self._follower, self._stuck_after_s, self.number = follower, stuck_after_s, follower.attempt
        self.news, self.pace = AlertDeduplicator(), Pace()
        self.status: LiveStatus | None = None
        self.slower: SlowerStep | None = None
        self._diagnosis: Check | None = None
        self._checking, self._pacing = _Chore(share / 2), _Chore(share / 6)
        self._analysing = _Chore(share / 2)
        # At the last diagnosis: the processes' states, and whether the job was stuck.
        self._checked: tuple[list[ProcessState], bool] | None = None
        self._analysed: object = None
        self._explained: SlowerFrom | None = None
        self._history = History()

    @property
    def check(self) -> Check | None:
        """The last steps alone can show a mismatch, but not who waits for whom."""
        if self._diagnosis or not self.status:
            return self._diagnosis
        recent = self.status.check
        found = tuple(each for each in recent.findings if each.kind == "mismatch")
        return dataclasses.replace(recent, findings=found, idle_s=None, stacks=None)

    def diagnose(self, *, forced: bool) -> None:
        follower, stuck_after_s = self._follower, self._stuck_after_s
        still_s, states = follower.still_s, list(follower.process_states)
        is_still = still_s >= max(min(SURE_AFTER_S, stuck_after_s), 1.25 * follower.period_s)
        if not (forced or is_still or any(state is not ProcessState.RUNNING for state in states)):
            self._diagnosis = self._checked = None
            return
        now = states, still_s >= stuck_after_s + follower.period_s
        # Whatever it costs, a job that has just become stuck or has ended is looked at.
        urgent = forced or (now != self._checked and (now[1] or not follower.goes_on))
        settled = now == self._checked and not is_still and not self._has_waits
        if urgent or (self._checking.is_due and not settled):
            with self._checking.doing(least_pause_s=min(still_s, stuck_after_s) / 8):
                tables = follower.read(share_of(_CHECKED_EVENTS, len(states)))
                self._diagnosis, self._checked = self._check(Pipeline(tables)), now

    @property
    def _has_waits(self) -> bool:
        findings = self._diagnosis.findings if self._diagnosis else ()
        return self._follower.goes_on and any(each.waited_s for each in findings)

    def _check(self, analysis: Pipeline) -> Check:
        timeline = analysis.diagnosed()
        check = analysis.check(self._stuck_after_s, timeline=timeline)
        is_all = self._stuck_after_s <= SURE_AFTER_S or not self._follower.goes_on
        if is_all or any(map(_is_for_good, check.findings)):
            return check
        early = analysis.check(SURE_AFTER_S, timeline=timeline)
        sure = tuple(filter(_is_for_good, early.findings))
        said = {each.message for each in sure}
        others = (each for each in check.findings if each.message not in said)
        return dataclasses.replace(check, findings=(*sure, *others))

    def analyse(self, *, forced: bool) -> Iterator[Item]:
        follower, pace = self._follower, self.pace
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
            self.status = status = status_of(tables, self._stuck_after_s, max(steps, 1), step + 1)
        self._analysed = state
        if slower and is_new:
            self.slower = self._history.explain(slower, status)
            yield self.slower
        self._history.add(step + 1, status)
        if status.verdict.judged_steps >= LEAST_JUDGED:
            yield from self.news.of_slowdowns(status.verdict.slowdowns)

    def _recent_events(self) -> int:
        """Of each rank. Files that lag by different times have fewer steps in common."""
        ranks, per_step = len(self._follower.files), self.pace.events_per_step
        affordable = _RECENT_EVENTS // ranks
        if per_step is None:
            return max(affordable, _LEAST_EVENTS // 4)
        step_s = statistics.median(self.pace.lengths.recent_s(RECENT_STEPS) or [math.inf])
        behind = self._follower.period_s / step_s if step_s > 0 else 0
        wanted = max(per_step * (RECENT_STEPS + 3 + behind), _LEAST_EVENTS)
        needed = per_step * (_LEAST_STEPS + behind)
        return math.ceil(min(max(min(wanted, affordable), needed), _CHECKED_EVENTS / ranks))
