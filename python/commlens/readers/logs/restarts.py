"""Works out from a log's facts where the last of its runs begins."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from commlens.readers.logs.facts import Exit, Rows, TornDown, WorkerEnded, rows_of
from commlens.readers.logs.lines import Moment
from commlens.tables.log import Failure, Timeout

_ATTEMPT_FOLDER = re.compile(r"attempt_([0-9]{1,7})")


def last_run(rows: Rows) -> Rows:
    return _from_last_new_failure(_after_earlier_exits(_without_earlier_folders(rows)))


def _without_earlier_folders(rows: Rows) -> Rows:
    """With `--log-dir`, torchrun puts each rank's output in `attempt_N/LOCAL_RANK`.

    A host that restarts only because another one failed keeps its number, and clears that folder.
    """
    attempts = {
        file: int(found[1])
        for file in {moment.file for moment, _ in rows}
        if (found := _ATTEMPT_FOLDER.fullmatch(file.parent.parent.name))
    }
    last = max(attempts.values(), default=0)
    earlier = {
        file
        for file, attempt in attempts.items()
        if attempt < last and file.parent.parent.with_name(f"attempt_{attempt + 1}").is_dir()
    }
    return [row for row in rows if row[0].file not in earlier]


def _after_earlier_exits(rows: Rows) -> Rows:
    ended_s = max(_earlier_exits_s(rows), default=0)

    def is_earlier(moment: Moment) -> bool:
        return moment.stamp_s is not None and moment.stamp_s <= ended_s

    floors = {
        moment.file: moment.number
        for moment, fact in rows
        if isinstance(fact, Exit | WorkerEnded) and is_earlier(moment)
    }
    return [
        (moment, fact)
        for moment, fact in rows
        if moment.number > floors.get(moment.file, -1) and not is_earlier(moment)
    ]


def _earlier_exits_s(rows: Rows) -> Iterator[int]:
    """Yields the times of exits after which the job was started again, and failed again."""
    by_rank: dict[int, set[int]] = defaultdict(set)
    by_launcher: dict[tuple[Path, int], list[tuple[int, WorkerEnded]]] = defaultdict(list)
    for moment, fact in rows:
        if moment.stamp_s and isinstance(fact, Exit) and fact.rank is not None:
            by_rank[fact.rank].add(moment.stamp_s)
        elif moment.stamp_s and isinstance(fact, WorkerEnded):
            by_launcher[moment.file, fact.launcher_pid].append((moment.stamp_s, fact))
    yield from (sorted(own)[-2] for own in by_rank.values() if len(own) > 1)
    in_summaries = {each.pid for _, each in rows_of(rows, Exit) if each.rank is not None}
    for ends in by_launcher.values():
        yield from _restarts_s(list(dict.fromkeys(ends)), in_summaries)


def _restarts_s(
    ends: list[tuple[int, WorkerEnded]], in_summaries: set[int | None]
) -> Iterator[int]:
    """Yields when one torchrun restarted its workers before their last failure.

    It doesn't announce a restart. But it reports one failure for each attempt, and prints a summary
    only when it gives up.
    """
    failures = sorted(end for end in ends if end[1].failed_local_rank is not None)
    if not failures:
        return
    last_s, last = failures.pop()
    retried_s = [at_s for at_s, each in failures if each.pid not in in_summaries]
    # Containers give several hosts' launchers one pid. Then it seems to go on after giving up, or
    # to end a worker twice.
    is_one_host = len(retried_s) == len(failures) and len({e.pid for _, e in ends}) == len(ends)
    if is_one_host:
        # After another host's failure it only closes its workers. They start in the order of their
        # local ranks, so any more that have a lower pid were of an earlier attempt.
        lower = sorted((each.pid, at_s) for at_s, each in ends if each.pid < last.pid)
        retried_s += [at_s for _, at_s in lower[::-1][last.failed_local_rank :]]
    if is_one_host or last.pid in in_summaries:
        yield from (at_s for at_s in retried_s if at_s < last_s)


def _from_last_new_failure(rows: Rows) -> Rows:
    """A rank that fails anew after its process has ended shows that the job was started again."""
    ended: dict[int, Moment] = {}
    raised: set[int] = set()  # whose processes end by the time that their launcher speaks
    known: set[tuple[int, int | None]] = set()
    last_end: dict[Path, int] = {}
    floors: dict[Path, int] = {}
    began_s = None
    watchdog_stamps = any(moment.stamp_s for moment, _ in rows_of(rows, TornDown))
    for moment, fact in rows:
        if isinstance(fact, Exit | TornDown):
            last_end[moment.file] = moment.number
            for rank in {fact.rank, *(raised if isinstance(fact, Exit) else ())}:
                if rank is not None:
                    ended.setdefault(rank, moment)
            raised = set() if isinstance(fact, Exit) else raised
        elif isinstance(fact, Timeout | Failure) and fact.rank is not None:
            is_timeout = isinstance(fact, Timeout)
            key = fact.rank, getattr(fact, "seq", None)
            waited_s = getattr(fact, "waited_s", None)
            end = ended.get(fact.rank)
            if end and end.stamp_s and moment.stamp_s and waited_s is not None:
                is_new = end.stamp_s < moment.stamp_s - waited_s
            else:
                # A numbered op is printed again as its process ends, without a time. An exception
                # is not.
                is_reprint = key in known or (watchdog_stamps and not moment.stamp_s)
                is_repeat = is_reprint if key[1] else moment.stamp_s is not None
                is_new = bool(end and end.file == moment.file and not is_repeat)
            if is_new:
                floors[moment.file] = last_end.get(moment.file, -1)
                began_s = moment.stamp_s and moment.stamp_s - (waited_s or 0)
                ended = {r: at for r, at in ended.items() if moment.file != at.file and r != key[0]}
            known.add(key)
            if not is_timeout or getattr(fact, "fails_with_peers", False):
                raised.add(fact.rank)

    def is_current(moment: Moment) -> bool:
        if moment.file in floors:
            return moment.number > floors[moment.file]
        return not (began_s and moment.stamp_s and moment.stamp_s < began_s)

    return [row for row in rows if is_current(row[0])]
