"""Puts the facts that a job's logs hold together into one account of its last run."""

import dataclasses
import signal
from pathlib import Path

from commlens.errors import InputError
from commlens.readers.logs.endings import exits_of, failures_of
from commlens.readers.logs.exceptions import ExceptionParser
from commlens.readers.logs.facts import Alarm, CutOff, Facts, NamedAbsent, Rows, TornDown, rows_of
from commlens.readers.logs.launchers import LauncherParser
from commlens.readers.logs.lines import LogScanner
from commlens.readers.logs.nccl_debug import NcclDebugParser
from commlens.readers.logs.restarts import last_run
from commlens.readers.logs.watchdog import WatchdogParser
from commlens.readers.progress import Tick
from commlens.tables.groups import DEFAULT
from commlens.tables.log import Counts, Log, Mismatch, Network, Timeout

MOST_RANKS = 2**20  # silent ranks are listed, so a garbled number must not make millions of them
_RESTARTS = "The log has several runs. The last is taken; cut out the one that you want"


class LogParser:
    """Reads one or more files, with a parser for each program that writes to them."""

    def __init__(self) -> None:
        self._facts, self._nccl = Facts(), NcclDebugParser()
        parsers = (WatchdogParser, ExceptionParser, LauncherParser)
        handlers = [parser(self._facts).handlers for parser in parsers]
        self._scanner = LogScanner([*handlers, self._nccl.handlers])

    def read(self, path: Path, tick: Tick) -> None:
        self._scanner.scan(path, tick)

    def finish(self, warnings: list[str]) -> Log:
        facts, network = self._facts, self._nccl.finish()
        rows = facts.rows
        if facts.unprefixed and not self._scanner.ranks:
            facts.warnings |= facts.doubts
            rows = sorted(rows + facts.unprefixed, key=lambda row: row[0][:2])
            # Two subgroups' or hosts' ranks can't be told apart, so who is silent is not known.
            timeouts = (each for _, each in rows_of(facts.unprefixed, Timeout))
            facts.has_gaps |= any(each.label or each.fails_with_peers for each in timeouts)
        if len(latest := last_run(rows)) < len(rows):
            facts.warn(_RESTARTS)
        latest = _without_false_timeouts(latest)
        log = Log(
            has_gaps=facts.has_gaps,
            timeouts=_timeouts(latest),
            counts=_counts(latest),
            mismatches=[each for _, each in rows_of(latest, Mismatch)],
            cut_off={each.rank for _, each in rows_of(latest, CutOff)},
            named_absent={rank for _, each in rows_of(latest, NamedAbsent) for rank in each.ranks},
        )
        ranks = {*self._scanner.ranks, *log.cut_off, *log.named_absent}
        ranks |= {each.rank for each in log.timeouts}
        ranks |= {getattr(fact, "rank", None) or 0 for _, fact in latest}
        seen = max(ranks, default=0) + 1
        log.world_size = max(seen, facts.stated_size, network.size)
        if log.world_size > MOST_RANKS:
            raise InputError(f"the log has a rank past the limit of {MOST_RANKS:,}")
        is_global = network.size == log.world_size and bool(network.rank_hosts)
        log.size_is_stated = is_global or facts.stated_size == log.world_size
        log.network = network if is_global else _without_ranks(network)

        exits = exits_of(latest, log.network.rank_pids)
        has_start = facts.has_start or facts.stated_size > 0
        log.failures = list(failures_of(latest, exits, has_start=has_start))
        ended = {each.rank: each for _, each in exits if each.rank is not None}
        log.terminated = {rank for rank, each in ended.items() if each.status == -signal.SIGTERM}
        launched_on = {rank: each.host for rank, each in ended.items() if each.host}
        log.hosts = log.network.rank_hosts or launched_on
        warnings += facts.warnings
        return log


def _without_ranks(network: Network) -> Network:
    """For a job whose communicators are all of subgroups, so that NCCL's ranks aren't global."""
    errors = [each._replace(rank=None) for each in network.errors]
    return Network(network.hosts, network.spans_hosts, errors=errors)


def _without_false_timeouts(rows: Rows) -> Rows:
    """The watchdog prints most of a timeout's lines for a lost connection too."""
    if any(each.waited_s for _, each in rows_of(rows, Timeout)) or not any(rows_of(rows, CutOff)):
        return rows
    return [row for row in rows if not isinstance(row[1], Timeout | Alarm | TornDown | Counts)]


def _timeouts(rows: Rows) -> list[Timeout]:
    """Several lines tell of one timeout, and a rank's later ops in a group follow its first."""
    merged: dict[tuple[int, int | None], dict[str | None, Timeout]] = {}
    for _, new in rows_of(rows, Timeout):
        alike = merged.setdefault((new.rank, new.seq), {})
        group = next(
            (each for each in alike if new.group in (each, None) or each is None), new.group
        )
        old = alike.pop(group, new)
        known = {name: value for name, value in vars(old).items() if value is not None}
        whole = dataclasses.replace(new, **known)
        alike[whole.group] = whole
    firsts: dict[tuple[int, str | None], Timeout] = {}
    for each in (timeout for alike in merged.values() for timeout in alike.values()):
        firsts.setdefault((each.rank, each.group), each)
    heard = {rank for rank, _ in firsts}
    named = {each.rank for _, each in rows_of(rows, Alarm) if each.rank is not None} - heard
    return sorted([*firsts.values(), *map(Timeout, named)], key=lambda each: each.rank)


def _counts(rows: Rows) -> list[Counts]:
    """Takes a rank's first line on each group: aborting a stuck op makes it count as finished."""
    firsts: dict[tuple[int, str | None], Counts] = {}
    for _, each in rows_of(rows, Counts):
        firsts.setdefault((each.rank, DEFAULT if each.label == DEFAULT else each.group), each)
    return list(firsts.values())
