"""What `check` returns. docs/reference/check.md says what each field means."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from commlens.display import Displayed
from commlens.tables.process import ProcessState, RankProcess

SCHEMA = 1  # of the JSON; it changes only when a key is removed or means something else
# Of the mismatches that come from what each rank did with its gradients, and not from one op.
SILENT_FIELDS = ("unwaited", "unreduced", "optimizer_step")


class Advice(NamedTuple):
    """The cause of a finding, or its possible causes, and the fix, each in whole sentences."""

    cause: str
    fix: str


def advice_fields(advice: Advice | None) -> dict[str, Any]:
    """The fields of a `Finding` that carry advice. `advice` has both parts in one text."""
    if advice is None:
        return dict.fromkeys(("cause", "fix", "advice"))
    return {"cause": advice.cause, "fix": advice.fix, "advice": " ".join(advice)}


@dataclass(frozen=True)
class Place:
    """An op, and some ranks that are in it or did it last."""

    ranks: tuple[int, ...]
    op: str
    group: str | None
    seq: int | None
    peer: int | None
    site: str | None
    step: int | None
    status: str
    age_s: float | None = None  # how long they have waited in it, or how long ago they left it
    value: str | None = None  # of a mismatch's field
    user_site: str | None = None
    stack: tuple[str, ...] | None = None
    purpose: str | None = None
    module: str | None = None
    thread: str | None = None
    region: str | None = None
    where: str | None = None  # the line, as the text has it
    waits_for: tuple[int, ...] | None = None  # of a wait, where that is known
    world: str | None = None  # of a wait in another world than its finding's


@dataclass(frozen=True)
class AwaitedProcess:
    """A process that a rank waits for, or that such a process waits for in turn."""

    pid: int
    message: str
    rank: int | None = None  # if it is one of the job's
    parent: int | None = None  # if it descends from the rank that waits
    name: str | None = None
    state: str | None = None
    blocked_on: str | None = None
    target: str | None = None  # the file, pipe or key that it is blocked on
    for_s: float | None = None  # how long it has been seen like this
    frames: tuple[str, ...] | None = None  # of its main thread, if it was forked from the rank
    outline: tuple[str, ...] = ()


@dataclass(frozen=True)
class OutsideWait:
    """What a rank's thread waits for outside its process: a child, a file lock or a store."""

    rank: int
    kind: str
    message: str
    target: str | None  # a lock's file, a store's keys, or a peer's address
    certain: bool  # or `processes` are only those that it can be waiting for
    processes: tuple[AwaitedProcess, ...]


@dataclass(frozen=True)
class RaisedException:
    """An exception that took a rank out of its loop. Its message is never recorded."""

    type: str
    site: str | None  # the line that raised it, and that line's function
    function: str | None


@dataclass(frozen=True)
class RankStack:
    """A thread's stack, on some ranks that have the same."""

    ranks: tuple[int, ...]
    thread: str
    for_s: float  # the shortest
    frames: tuple[str, ...]  # the innermost first
    outline: tuple[str, ...]  # the same, as the text has them
    outside_waits: tuple[OutsideWait, ...] = ()  # of each of those ranks that has one


@dataclass(frozen=True)
class Link:
    """Where NCCL stopped moving."""

    rank: int
    channel: int
    direction: str | None
    peer: int | None
    nccl_peer: int | None
    steps: int | None
    steps_done: int | None
    waiting_for: str | None


@dataclass(frozen=True)
class Finding:
    """One hang, mismatch or death: who is at fault, in which op, and who waits because of it."""

    kind: str
    ranks: tuple[int, ...]  # that the evidence is against, which may be none
    message: str
    field: str | None = None
    waiting: tuple[int, ...] = ()
    suspected: bool = False
    op: str | None = None
    group: str | None = None
    seq: int | None = None
    site: str | None = None
    state: ProcessState | None = None  # of the ranks at fault, if it is the same for all
    waited_s: float | None = None  # the longest
    sides: tuple[Place, ...] = ()
    cycle: tuple[int, ...] = ()  # each waits for the next, and the last for the first
    waits: tuple[Place, ...] = ()
    last: tuple[Place, ...] = ()
    ended_after: tuple[int, ...] = ()
    link: Link | None = None
    hosts: tuple[str, ...] = ()  # of the ranks at fault
    step: int | None = None
    region: str | None = None
    user_site: str | None = None
    advice: str | None = None  # `cause` and `fix` in one text
    stacks: tuple[RankStack, ...] | None = None  # of the ranks at fault, if they were sampled
    held_up: tuple[int, ...] = ()  # who waits, at fault or not, other than in the background
    faulty_hosts: tuple[str, ...] = ()  # those of `hosts` that the evidence is against
    cause: str | None = None
    fix: str | None = None
    may_wait_unseen: tuple[int, ...] = ()  # awaited, but perhaps in unrecorded communication
    suspects: tuple[int, ...] = ()  # that may be at fault, though the input doesn't show it
    exception: RaisedException | None = None
    # The rest is for a job of several worlds. All ranks above are those of this one.
    world: str | None = None
    processes: tuple[RankProcess, ...] = ()  # that are at fault or held up, with their names
    waits_in_other_worlds: tuple[Place, ...] = ()  # that follow from it

    def only_suspecting(self, ranks: Collection[int]) -> "Finding":
        """Moves some of the ranks at fault to the suspects."""
        if not ranks:
            return self
        return dataclasses.replace(
            self,
            ranks=tuple(sorted({*self.ranks} - {*ranks})),
            suspects=tuple(sorted({*self.suspects, *ranks})),
        )


@dataclass(frozen=True)
class WorldSize:
    """One of a job's worlds."""

    name: str | None
    size: int


@dataclass(frozen=True)
class AttemptRow:
    """How far one attempt of a job got, and what ended it."""

    attempt: int
    ended_by: str  # the kind of its first finding; or finished, running or unknown
    ranks: tuple[int, ...]  # at fault
    steps: int | None
    duration_s: float  # from the start of its first process
    in_steps_s: float  # without start-up, idle time and the time between steps
    hosts: tuple[str, ...]
    world: str | None
    message: str | None
    restart_s: float | None = None  # from the last step of the attempt before, to its own first


@dataclass(frozen=True, repr=False)
class Check(Displayed):
    """The findings on one attempt of a job, and what they cover."""

    schema: int
    findings: tuple[Finding, ...]  # the root cause first
    world_size: int
    states: dict[str, tuple[int, ...]]  # ranks, by what had become of them
    events: int
    stuck_after_s: float
    warnings: tuple[str, ...]
    processes: tuple[RankProcess, ...] = ()
    idle_s: float | None = None  # since any rank's last op, if that is long and some rank runs
    stacks: tuple[RankStack, ...] | None = None  # of all ranks, if asked for or if they are idle
    advice: str | None = None  # on how to learn more
    unseen: tuple[str, ...] = ()  # ways of communicating that are in use, and are not recorded
    idle_ranks: tuple[int, ...] = ()  # that are waiting for work
    worlds: tuple[WorldSize, ...] = ()  # if there are several. The fields above are of the first.
    attempts: tuple[AttemptRow, ...] = ()
    goodput: float | None = None
    repeated_hosts: tuple[str, ...] = ()
    all_clear: str | None = None  # what no finding means, for an input that holds no events

    @property
    def hosts_at_fault(self) -> list[str]:
        return sorted({host for finding in self.findings for host in finding.faulty_hosts})

    def to_dict(self) -> dict[str, Any]:
        """What `commlens check --json` prints."""
        result: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return result
