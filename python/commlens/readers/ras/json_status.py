"""Parses `ncclras -f json`, of NCCL 2.28.7 and later. It has every rank of every communicator."""

import json
from typing import Annotated

import msgspec

from commlens.errors import InputError
from commlens.tables.ras import Cohort, Communicator, Member, RasStatus

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
# By ncclResult_t, in NCCL's own words. 0 is success and 7 is "in progress".
_ERRORS = {
    1: "Unhandled CUDA error",
    2: "System error",
    3: "Internal error",
    4: "Invalid argument",
    5: "Invalid usage",
    6: "Remote process error",
}


class _Status(msgspec.Struct):
    """The state of a rank that answered, or why one did not."""

    init_state: int = 0
    async_error: int = 0
    unresponsive: bool = False
    considered_dead: bool = False


class _Rank(msgspec.Struct):
    """One rank of a communicator."""

    rank: _Count
    host: str
    pid: int
    cuda_dev: int
    status: _Status
    collective_counts: dict[str, _Count] = {}

    @property
    def member(self) -> Member:
        return Member(self.rank, self.host, self.pid, self.cuda_dev)


class _Communicator(msgspec.Struct):
    """One communicator. A missing rank may also have left it, or not have joined it yet."""

    hash: str
    size: _Count
    ranks: list[_Rank]
    missing_ranks: list[_Rank]


class _Answer(msgspec.Struct):
    """The answer to one query."""

    communicators: list[_Communicator]


def parse_json(text: str) -> list[RasStatus]:
    """Answers may follow each other, with a shell's prompt or the server's "OK" in between."""
    statuses, decoder, end = [], json.JSONDecoder(), 0
    try:
        while (start := text.find("{", end)) >= 0:
            content, end = decoder.raw_decode(text, start)
            statuses.append(_status_of(msgspec.convert(content, _Answer, strict=False)))
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"it is RAS output that is truncated or damaged ({error})") from error
    return statuses


def _status_of(answer: _Answer) -> RasStatus:
    ranks = [rank for each in answer.communicators for rank in (*each.ranks, *each.missing_ranks)]
    lost = {rank.member._replace(rank=-1): rank.status for rank in ranks if _is_lost(rank)}
    return RasStatus(
        gpus=len({rank.member[1:] for rank in ranks}),
        communicators=list(map(_communicator_of, answer.communicators)),
        unresponsive=_cohort([each for each, status in lost.items() if not status.considered_dead]),
        dead=_cohort([each for each, status in lost.items() if status.considered_dead]),
    )


def _communicator_of(listed: _Communicator) -> Communicator:
    result = Communicator(listed.hash.removeprefix("0x").zfill(16), listed.size)
    result.members = [rank.member for rank in (*listed.ranks, *listed.missing_ranks)]
    result.missing = _cohort([rank.member for rank in listed.missing_ranks if _is_lost(rank)])
    for rank in listed.ranks:
        cohorts = [
            result.launched.setdefault(op, {}).setdefault(count, Cohort(0))
            for op, count in rank.collective_counts.items()
        ]
        if error := _ERRORS.get(rank.status.init_state) or _ERRORS.get(rank.status.async_error):
            cohorts.append(result.errors.setdefault(error, Cohort(0)))
        for cohort in cohorts:
            cohort.size += 1
            cohort.members.append(rank.member)
    return result


def _is_lost(rank: _Rank) -> bool:
    return rank.status.unresponsive or rank.status.considered_dead


def _cohort(members: list[Member]) -> Cohort | None:
    return Cohort(len(members), members) if members else None
