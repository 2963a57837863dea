"""Says where each rank stood when a job timed out: in which op, past it, idle, or unknown."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from commlens.analysis.hangs.findings import Place
from commlens.analysis.hangs.set_up_calls import grouped
from commlens.tables.groups import DEFAULT
from commlens.tables.log import Counts, Log, Timeout
from commlens.tables.ops import OPS, Side

_MESSAGES = ("send", "recv")
_UNNAMED_OP = "an op"


def is_collective(op: str | None) -> bool:
    """Only a collective has the same number on all ranks. Messages are each rank's own count."""
    return op in OPS and op not in _MESSAGES


def needs_all(op: str | None) -> bool:
    """Whether no rank can finish the op before every rank has begun it."""
    return op in OPS and OPS[op].sources is OPS[op].destinations is Side.ALL


@dataclass
class Group:
    """The waits that are known to be in one process group, and its members' counters."""

    waits: list[Timeout]  # also those that only a counter shows, and that have not timed out
    counts: dict[int, Counts]
    is_world: bool  # it is the default group, or nothing says that it is smaller

    @cached_property
    def first(self) -> list[Timeout]:
        """The waits in the earliest collective. Later ones follow from it."""
        numbers = [each.seq for each in self.waits if each.seq and is_collective(each.op)]
        seq = min(numbers, default=None)
        return [
            each
            for each in self.waits
            if seq and each.seq == seq and (each.op is None or is_collective(each.op))
        ]

    @cached_property
    def op(self) -> Timeout:
        """The wait that stands for the group: one that says most of its earliest op."""
        return max(self.first or self.waits, key=lambda each: (bool(each.op), bool(each.site)))

    @cached_property
    def finished(self) -> set[int]:
        """The ranks that are proven to have finished the earliest collective."""
        if not self.first or not (seq := self.op.seq):
            return set()
        reached = {each.rank: (each.seq or 0) - 1 for each in self.waits if is_collective(each.op)}
        reached |= {rank: each.finished for rank, each in self.counts.items()}
        # No rank gets further than just past an op that needs all. A higher count is of messages.
        most = seq if needs_all(self.op.op) else float("inf")
        passed = {rank for rank, number in reached.items() if seq <= number <= most}
        return passed - {each.rank for each in self.first}


class Standings:
    """Sorts all ranks of a job by what its log shows of them.

    A rank `waits` in some op, or is `idle`: its counters show that it had no op pending on the
    default group. Of the `silent` ones nothing is known.
    """

    def __init__(self, log: Log) -> None:
        self.log = log
        self.timed_out = {each.rank for each in log.timeouts}
        # Of some timeouts only another rank's word is left, and then a counter may say more.
        placed = [each for each in log.timeouts if each != Timeout(each.rank)]
        unplaced = set(range(log.world_size)) - {each.rank for each in placed}
        pending = [
            Timeout(each.rank, seq=each.finished + 1, group=each.group, label=each.label)
            for each in log.counts
            if each.launched > each.finished and each.rank in unplaced
        ]
        self.groups = list(_groups(log, [*placed, *pending]))
        if heard_of := (self.timed_out & unplaced) - {each.rank for each in pending}:
            self.groups.append(Group([Timeout(rank) for rank in heard_of], {}, is_world=False))
        self.waiting = self.timed_out | {each.rank for each in pending} | log.cut_off
        self.idle = {each.rank for each in log.counts if each.launched == each.finished}
        self.idle -= self.waiting
        self.silent = set(range(log.world_size)) - self.waiting - self.idle

    @property
    def is_whole(self) -> bool:
        """Whether the log shows where every rank was, as far as it knows of ranks."""
        return not self.silent and not self.log.has_gaps

    @cached_property
    def places(self) -> tuple[Place, ...]:
        """The ops in which ranks wait. One whose line lacks a detail goes with those that fit."""
        return tuple(self.place_of(waits) for group in self.groups for waits in _alike(group.waits))

    def place_of(self, waits: Sequence[Timeout]) -> Place:
        def first(name: str) -> str | None:
            return next(filter(None, (getattr(each, name) for each in waits)), None)

        ranks, site = tuple(sorted({each.rank for each in waits})), first("site")
        return Place(
            ranks=ranks,
            op=first("op") or _UNNAMED_OP,
            group=first("label"),
            seq=waits[0].seq,
            peer=None,
            site=site,
            step=None,
            status="pending" if self.timed_out.isdisjoint(ranks) else "failed",
            age_s=max((each.waited_s for each in waits if each.waited_s), default=None),
            user_site=site,
            where=site and site.rpartition("/")[2],
        )


def _alike(waits: Sequence[Timeout]) -> Iterator[list[Timeout]]:
    for numbered in grouped(waits, lambda each: each.seq).values():
        for same_op in _split(numbered, "op"):
            yield from _split(same_op, "site")


def _split(waits: Sequence[Timeout], field: str) -> Iterable[list[Timeout]]:
    values = Counter(filter(None, (getattr(each, field) for each in waits)))
    usual = max(values, key=values.__getitem__, default=None)
    return grouped(waits, lambda each: getattr(each, field) or usual).values()


def _groups(log: Log, waits: Sequence[Timeout]) -> Iterator[Group]:
    """Puts waits together only where their lines show that they are in one group."""
    counts = grouped(log.counts, _name_of)
    for name, named in grouped(_with_groups(waits), _name_of).items():
        places = [each.group_rank for each in named if each.group_rank is not None]
        has_global_ranks = all(each.group_rank in (None, each.rank) for each in named)
        # Before torch 2.4 a group's name is only each process's own count of its groups.
        if len(set(places)) < len(places) or (name is None and not has_global_ranks):
            for alike in grouped(named, lambda each: (each.op, each.seq)).values():
                yield Group(alike, {}, is_world=False)
        else:
            is_large = name is None or 2 * len(named) > log.world_size
            own = {each.rank: each for each in counts.get(name, ())}
            yield Group(named, own, is_world=name == DEFAULT or (has_global_ranks and is_large))


def _name_of(line: Timeout | Counts) -> Hashable:
    return DEFAULT if line.label == DEFAULT else line.group


def _with_groups(waits: Sequence[Timeout]) -> Iterator[Timeout]:
    """Before torch 2.14 a timeout's group is named on a second line, which may be lacking."""
    in_default = {each.seq: each for each in waits if each.label == DEFAULT and each.seq}
    for each in waits:
        twin = in_default.get(each.seq or 0)
        if twin and not each.group and each.group_rank == each.rank and twin.op in (None, each.op):
            yield dataclasses.replace(each, group=twin.group, label=twin.label)
        else:
            yield each
