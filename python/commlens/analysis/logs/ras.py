"""Finds the dead, the failed and those that are behind, in what NCCL's RAS reported.

RAS counts the collectives that each rank has launched, through c10d or not. In a running job the
counts differ for a moment, so a difference that a second query shows to move is no finding.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from commlens.analysis.hangs.findings import Advice, Finding
from commlens.analysis.logs.findings import suspected
from commlens.tables.ras import Cohort, Communicator, Member, RasStatus
from commlens.wording import hosts_text, plural, ranks_text

_ANY_OP = "collective"  # what NCCL 2.24 and 2.25 count
_ASK_AGAIN = "Query again in a few seconds, and give `commlens check` both answers."
_BEHIND = "Those behind are stuck, slow or on another path in the job's code."
_CROSSED = "Each is ahead elsewhere, so the ranks' calls differ in kind or order."
_LIST_ALL = " `ncclras -v` names more ranks, and `ncclras -f json` all."

_Process = tuple[str | None, int | None, int | None]  # its host, pid and GPU


class _Lag(NamedTuple):
    """The ranks of one communicator that have launched the fewest of some op."""

    communicator: Communicator
    op: str
    fewest: int
    most: int
    behind: Cohort


class RasDiagnosis:
    """Judges the last of some answers, and takes the one before to see whether the job moves."""

    def __init__(self, statuses: Sequence[RasStatus]) -> None:
        self.status, self._earlier = statuses[-1], statuses[-2:-1]
        # RAS numbers ranks within each communicator. In one of all GPUs they are the global ranks.
        self.ranks: dict[_Process, int] = {
            member[1:]: member.rank
            for each in reversed(self.status.communicators)
            if self._is_world(each)
            for member in each.members
            if member.pid
        }

    def findings(self) -> list[Finding]:
        """A rank that is lost or has failed explains why others are behind."""
        return [*self._lost()] or [*self._errors()] or [*self._lags()]

    def _is_world(self, communicator: Communicator) -> bool:
        return communicator.size == self.status.gpus

    def _lost(self) -> Iterator[Finding]:
        status = self.status
        missing = [(each, each.missing) for each in status.communicators if each.missing]
        listed = {m.rank for each, lost in missing if self._is_world(each) for m in lost.members}
        cohorts = {"dead": status.dead, "unresponsive": status.unresponsive}
        for state, lost in ((state, each) for state, each in cohorts.items() if each):
            ranks = self._global_ranks(lost.members)
            if not ranks and not all(cohorts.values()):  # NCCL 2.24 lists ranks without processes
                ranks = listed
            verb = "was given up for dead by" if state == "dead" else "did not answer"
            verb = verb.replace("was ", "were ") if lost.size > 1 else verb
            yield suspected(
                "dead",
                f"{_names(ranks, lost)} {verb} NCCL's RAS",
                Advice(
                    "A process has ended or is stopped, or its host is cut off from the others.",
                    "See whether it still runs, and look at its log and its host's `dmesg`."
                    + _LIST_ALL * (len(lost.members) < lost.size),
                ),
                ranks=ranks,
                hosts=_hosts(lost.members),
                suspected=state != "dead",
            )
        for communicator, lost in missing[: not any(cohorts.values())]:
            ranks = self._global_ranks(lost.members, communicator)
            message = f"{_names(ranks, lost)} gave RAS no data on {_name(communicator)}"
            yield suspected("missing", message, None, suspects=ranks)

    def _errors(self) -> Iterator[Finding]:
        seen = set()
        for communicator in self.status.communicators:
            for error, cohort in communicator.errors.items():
                ranks = self._global_ranks(cohort.members, communicator)
                if (names := _names(ranks, cohort), error) in seen:
                    continue
                seen.add((names, error))
                # These two are also what a rank gets when its peer or the network has failed.
                is_own = error not in ("Remote process error", "System error")
                yield suspected(
                    "failed",
                    f'{names} had the error "{error}" in {_name(communicator)}',
                    None
                    if is_own
                    else Advice(
                        "A peer or the network between them has failed.",
                        "With NCCL_DEBUG=WARN, NCCL's own lines name the peer.",
                    ),
                    ranks=ranks if is_own else (),
                    suspects=() if is_own else ranks,
                    hosts=_hosts(cohort.members),
                )

    def _lags(self) -> Iterator[Finding]:
        earlier = {
            (each.hash, op): min(cohorts)
            for status in self._earlier
            for each in status.communicators
            for op, cohorts in each.launched.items()
            if cohorts
        }
        lags = [
            lag
            for each in self.status.communicators
            for lag in _lags_in(each)
            if earlier.get((each.hash, lag.op), lag.fewest) == lag.fewest
        ]
        # A rank that is ahead in one communicator is held up there, and so falls behind in others.
        held_up = {
            member[1:]
            for lag in lags
            for member in lag.communicator.launched[lag.op][lag.most].members
        }
        times_behind = Counter(
            member[1:] for lag in lags for member in lag.behind.members if member.pid
        )
        most_often = max((n for each, n in times_behind.items() if each not in held_up), default=0)
        roots = {
            each for each, n in times_behind.items() if n == most_often and each not in held_up
        }
        told: set[_Process] = set()
        for lag in sorted(lags, key=lambda each: each.behind.size):
            own = [member for member in lag.behind.members if member[1:] in roots - told]
            if own or not (roots or told):
                told |= {member[1:] for member in own or [Member(-1)]}
                is_confirmed = (lag.communicator.hash, lag.op) in earlier
                yield self._about_lag(lag, own, is_confirmed=is_confirmed)

    def _about_lag(self, lag: _Lag, roots: list[Member], *, is_confirmed: bool) -> Finding:
        communicator, behind = lag.communicator, lag.behind
        if roots:
            behind = Cohort(len(roots), roots)
        ranks = self._global_ranks(behind.members, communicator)
        op = "" if lag.op == _ANY_OP else f"{lag.op} "
        message = (
            f"{_names(ranks, behind)} had launched {plural(lag.fewest, f'{op}op')} in "
            f"{_name(communicator)}, and other ranks {lag.most:,}"
        )
        message += ". Two queries show the same count" * is_confirmed
        # If most ranks are behind, it may be the few others that made one call too many.
        is_clear = bool(roots) and 2 * behind.size <= (communicator.size or 0)
        is_crossed = not roots and any(each.pid for each in behind.members)
        cause, fix = _CROSSED if is_crossed else _BEHIND, "Look at their stacks with `py-spy dump`."
        if not is_confirmed:
            cause += " A job that is running shows this for a moment too."
            fix = f"{_ASK_AGAIN} {fix}"
        return suspected(
            "mismatch" if is_crossed else "missing",
            message,
            Advice(cause, fix + _LIST_ALL * (len(behind.members) < behind.size)),
            ranks=ranks if is_clear else (),
            suspects=() if is_clear else ranks,
            hosts=_hosts(behind.members),
            field="count" if is_crossed else None,
        )

    def _global_ranks(
        self, members: Iterable[Member], communicator: Communicator | None = None
    ) -> set[int]:
        if communicator and self._is_world(communicator):
            return {member.rank for member in members}
        return {self.ranks[member[1:]] for member in members if member[1:] in self.ranks}


def _lags_in(communicator: Communicator) -> Iterator[_Lag]:
    for op, cohorts in communicator.launched.items():
        if len(cohorts) > 1:
            behind = cohorts[min(cohorts)]
            others = [each for each in cohorts.values() if each is not behind]
            # The text leaves out a large cohort, which is then all ranks but those that it names.
            named = {member.rank for each in others for member in each.members}
            if not behind.members and len(named) + behind.size == communicator.size:
                rest = sorted(set(range(communicator.size or 0)) - named)
                behind = Cohort(behind.size, [Member(rank) for rank in rest])
            yield _Lag(communicator, op, min(cohorts), max(cohorts), behind)


def _name(communicator: Communicator) -> str:
    size = f" of {plural(communicator.size, 'rank')}" if communicator.size else ""
    return f"communicator {communicator.hash}{size}"


def _names(ranks: set[int], cohort: Cohort) -> str:
    """Names ranks by their processes where their global ranks aren't known."""
    processes = [f"process {each.pid} on {each.host}" for each in cohort.members if each.pid]
    if len(ranks) >= cohort.size:
        where = processes[0] if len(processes) == 1 else hosts_text(_hosts(cohort.members))
        return ranks_text(sorted(ranks)) + (f" ({where})" if where else "")
    if processes and len(processes) == cohort.size:
        return hosts_text(processes)
    return plural(cohort.size, "rank")


def _hosts(members: Iterable[Member]) -> tuple[str, ...]:
    return tuple(sorted({each.host for each in members if each.host}))
