"""Follows a live job for `top`, `watch` and `run`, within a share of one core."""

import math
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from commlens.analysis.hangs.findings import Check, Finding
from commlens.analysis.job.waits import join_checks
from commlens.errors import InputError, warn
from commlens.monitor.alerts import AlertDeduplicator, Item, SlowerStep
from commlens.monitor.chore import Chore
from commlens.monitor.directory import JobDirectory
from commlens.monitor.follower import Follower
from commlens.monitor.status import RECENT_STEPS, LiveStatus
from commlens.monitor.world import SURE_AFTER_S, WorldMonitor, is_for_good
from commlens.tables.process import ProcessState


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
    worlds: tuple[str, ...] = ()  # if there are several. The steps and `status` are of the first.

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
        """Without `analyses` it only looks for hangs and deaths. `JobDirectory` has `run_id`."""
        self.directory = JobDirectory(directory, run_id)
        self._stuck_after_s, self._share, self.analyses = stuck_after_s, share, analyses
        self._refreshing = Chore(share / 3)
        self._worlds: list[WorldMonitor] = []  # the main one first
        self._attempt, self._news = 0, AlertDeduplicator()
        self._has_warned = False

    @property
    def follower(self) -> Follower:
        """Of the main world."""
        return self._worlds[0].follower

    def pause_s(self, interval_s: float) -> float:
        """How long to wait before the next snapshot."""
        return max(interval_s, self._refreshing.due_s - time.monotonic())

    def _refresh(self, *, patient: bool = False, suspended: bool = False) -> None:
        directory = self.directory
        directory.refresh(forced=any(each.follower.has_joined_a_world for each in self._worlds))
        if self._attempt != directory.attempt:
            self._worlds, self._attempt, self._news = [], directory.attempt, AlertDeduplicator()
        known, worlds = {each.follower.world.name: each for each in self._worlds}, directory.worlds
        self._worlds = []
        for world in worlds:
            one = known.get(world.name) or WorldMonitor(
                Follower(directory, world), self._stuck_after_s, self._share / len(worlds)
            )
            if world is not one.follower.world:
                one.follower.adopt(world)
            one.follower.refresh(patient=patient, suspended=suspended)
            self._worlds.append(one)
        self._worlds.sort(key=lambda each: each.follower.weight, reverse=True)

    @property
    def _check(self) -> Check | None:
        checks = [check for each in self._worlds if (check := each.world_check)]
        return join_checks(checks, len(self._worlds) > 1) if checks else None

    def look(self, *, thorough: bool = False, suspended: bool = False) -> Snapshot:
        """Raises `InputError` while there is no job. A `thorough` look spares no time.

        `suspended` is as for `Follower.refresh`.
        """
        with self._refreshing.doing():
            self._refresh(patient=thorough, suspended=suspended)
        for world in self._worlds:
            world.diagnose(forced=thorough)
        main, *others = self._worlds
        news: list[Item] = []
        try:
            if self.analyses:
                news += main.analyse([each.follower for each in others], forced=thorough)
        except Exception as error:  # a hang must still be seen
            if thorough:
                raise
            if not self._has_warned and not isinstance(error, InputError):
                self._has_warned = True
                warn(f"the job's last steps could not be analysed: {error!a}")
        check, recent_s = self._check, main.pace.lengths.recent_s(RECENT_STEPS)
        findings = check.findings if check else ()
        own = [each.follower for each in self._worlds if each.follower.world.joined_as is None]
        goes_on = any(each.goes_on for each in own)
        return Snapshot(
            attempt=self._attempt,
            world_size=sum(each.world_size for each in own),
            states=sum((Counter(each.states) for each in own), Counter()),
            still_s=main.follower.still_s,
            step=main.pace.step,
            step_s=statistics.median(recent_s) if recent_s else None,
            check=check,
            status=main.status,
            slower=main.slower,
            news=(*self._news.of_findings(findings), *news),
            hang=next(filter(self._is_hang, findings), None) if goes_on else None,
            worlds=tuple(each.follower.world.name for each in self._worlds) if others else (),
        )

    def is_overdue(self) -> bool:
        """Whether a finding's ranks have made no progress for as long as makes an op stuck.

        That takes time, however sure the finding is, and a diagnosis that is made at this moment.
        Ranks that wait for others which are still at work, in a group of their own, don't count.
        """
        limit_s, attempt = self._stuck_after_s, self._attempt

        def has_stood_still(finding: Finding) -> bool:
            named = (w.follower for w in self._worlds if w.follower.world.name == finding.world)
            follower = next(named, self.follower)
            awaited = finding.ranks + finding.may_wait_unseen
            idle_s = min(finding.waited_s or 0, follower.idle_s(finding.held_up))
            return idle_s >= limit_s and not follower.has_launched(awaited, limit_s)

        def seems_so() -> bool:
            return any(map(has_stood_still, check.findings if (check := self._check) else ()))

        if self.directory.job.may_be_mixed or not seems_so():
            return False
        self._refresh()
        for world in self._worlds:
            world.diagnose(forced=True)
        return attempt == self._attempt and seems_so()

    def _is_hang(self, finding: Finding) -> bool:
        limit_s = min(self._stuck_after_s, SURE_AFTER_S if is_for_good(finding) else math.inf)
        return bool(finding.held_up) and (finding.waited_s or 0) >= limit_s
