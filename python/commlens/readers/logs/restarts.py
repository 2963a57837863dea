"""Works out from a log's facts where the last of its runs begins."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from commlens.readers.logs.facts import Exit, Exits, Rows, TornDown, rows_of
from commlens.readers.logs.lines import Moment
from commlens.tables.log import Failure, Timeout


def last_run(rows: Rows) -> Rows:
    return _from_last_new_failure(_after_earlier_exits(rows))


def _earlier_exits_s(exits: Exits) -> Iterator[int]:
    """Yields the times of exits after which the job was started again.

    That is so if a rank exits twice, or if torchrun tells of a failure without the summary that it
    prints on giving up, and does give up on a later one. Its pid alone may be another host's too.
    """
    stamps_s: dict[int, set[int]] = defaultdict(set)
    retried_s: dict[tuple[Path, int], int] = {}
    in_summaries = {each.pid for _, each in exits if each.rank is not None}
    for moment, each in exits:
        if moment.stamp_s and each.rank is not None:
            stamps_s[each.rank].add(moment.stamp_s)
        elif moment.stamp_s and each.launcher_pid:
            launcher = moment.file, each.launcher_pid
            if each.pid not in in_summaries:
                retried_s[launcher] = moment.stamp_s
            elif retried_s.get(launcher, moment.stamp_s) < moment.stamp_s:
                yield retried_s[launcher]
    yield from (sorted(own)[-2] for own in stamps_s.values() if len(own) > 1)


def _after_earlier_exits(rows: Rows) -> Rows:
    exits = list(rows_of(rows, Exit))
    ended_s = max(_earlier_exits_s(exits), default=0)

    def is_earlier(moment: Moment) -> bool:
        return moment.stamp_s is not None and moment.stamp_s <= ended_s

    floors = {moment.file: moment.number for moment, _ in exits if is_earlier(moment)}
    return [
        (moment, fact)
        for moment, fact in rows
        if moment.number > floors.get(moment.file, -1) and not is_earlier(moment)
    ]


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
