"""Works out from a log's facts how its processes ended."""

import dataclasses
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path

from commlens.readers.logs.facts import Alarm, CutOff, Exit, Exits, Rows, TornDown, rows_of
from commlens.readers.logs.lines import Moment
from commlens.tables.log import Failure, Mismatch, Timeout

# A timeout ends a rank with SIGABRT or an exception, and a launcher ends it with SIGTERM.
_CRASHES = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}


def exits_of(rows: Rows, rank_pids: Mapping[int, int]) -> Exits:
    """torchrun tells of its first failure twice, and has the global rank only the second time.

    Where that is missing, NCCL's lines may have the rank of the pid.
    """
    exits = list(rows_of(rows, Exit))
    firsts = {each.pid for _, each in exits if each.rank is None and each.pid}
    ranked = {each.pid for _, each in exits if each.rank is not None and each.pid}
    by_pid: dict[int | None, int | None] = {}
    for rank, pid in rank_pids.items():  # containers can give ranks on several hosts one pid
        by_pid[pid] = None if pid in by_pid else rank
    return [
        (moment, each._replace(rank=by_pid.get(each.pid)))
        if each.rank is None
        else (moment, each._replace(is_first=each.is_first or each.pid in firsts))
        for moment, each in exits
        if each.rank is not None or each.pid not in ranked
    ]


def failures_of(rows: Rows, exits: Exits, *, has_start: bool) -> Iterator[Failure]:
    """Yields each process's own failure, which is a cause only if no timeout came before it."""
    alarms = _Alarms(rows)
    ended = {each.rank: moment for moment, each in exits}
    raised: dict[int | None, Failure] = {}
    cut_off = {each.rank: moment for moment, each in reversed([*rows_of(rows, CutOff)])}
    for moment, failure in rows_of(rows, Failure):
        end = ended.get(failure.rank)
        is_early = alarms.follow(moment) or bool(end and end.stamp_s and alarms.follow(end))
        # A rank that has lost its peers often raises again as it cleans up.
        lost = cut_off.get(failure.rank) if failure.rank is not None else None
        is_cause = failure.is_cause and is_early and not (lost and lost.number < moment.number)
        raised.setdefault(failure.rank, dataclasses.replace(failure, is_cause=is_cause))
    yield from raised.values()

    # The exit of a rank that has told of its own end adds nothing.
    told = {fact.rank for _, fact in rows if isinstance(fact, Timeout | CutOff | Mismatch)}
    told = (told | raised.keys()) - {None}
    is_order_known = has_start or any(isinstance(fact, Timeout | CutOff) for _, fact in rows)
    for moment, each in exits:
        has_crashed = -each.status in _CRASHES
        may_have_told = each.rank in told or (each.rank is None and told and not has_crashed)
        if each.status == -signal.SIGTERM or may_have_told:
            continue
        # These can also follow a timeout that a log's tail lacks. Status 1 is any exception's.
        is_ambiguous = each.status == -signal.SIGSEGV or each.status > 1
        if each.is_first and alarms.follow(moment):
            yield Failure(
                rank=each.rank,
                text=_exit_text(each.status),
                is_cause=is_order_known if is_ambiguous else has_crashed,
                is_signal=each.status < 0,
                name=each.name + (f" on {each.host}" if each.host else ""),
            )


class _Alarms:
    """The first signs of a timeout: of each file by its order, and of all by their clocks."""

    def __init__(self, rows: Rows) -> None:
        self._first_lines: dict[Path, int] = {}
        stamps = []
        for moment, fact in rows:
            if isinstance(fact, Timeout | Alarm | TornDown):
                self._first_lines.setdefault(moment.file, moment.number)
                stamps.append(moment.stamp_s)
        self._first_s = min(filter(None, stamps), default=None)

    def follow(self, moment: Moment) -> bool:
        """Whether none is known to come earlier. Files are often joined, so clocks count first."""
        if moment.stamp_s and self._first_s:
            return moment.stamp_s < self._first_s
        return moment.number <= self._first_lines.get(moment.file, moment.number)


def _exit_text(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by {_SIGNAL_NAMES.get(-status, f'signal {-status}')}"
