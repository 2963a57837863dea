"""What NCCL's RAS subsystem reported of a running job, whether as text or as JSON."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Member(NamedTuple):
    """A rank of a communicator. The text names the process only of a few ranks that stand out."""

    rank: int  # within the communicator
    host: str | None = None
    pid: int | None = None
    gpu: int | None = None


@dataclass
class Cohort:
    """The ranks of a communicator that have one count of ops, or one error."""

    size: int
    members: list[Member] = field(default_factory=list)  # those that are named


@dataclass
class Communicator:
    """One of NCCL's communicators. The text lists only those that something is wrong with."""

    hash: str
    size: int | None = None
    # By op, and then by how many of it were launched. Before NCCL 2.26 all ops count as one.
    launched: dict[str, dict[int, Cohort]] = field(default_factory=dict)
    errors: dict[str, Cohort] = field(default_factory=dict)
    missing: Cohort | None = None  # the ranks that did not answer
    members: list[Member] = field(default_factory=list)  # all that are named anywhere


@dataclass
class RasStatus:
    """The answer to one query."""

    gpus: int = 0  # of the whole job
    communicators: list[Communicator] = field(default_factory=list)
    # Processes, whose `rank` is -1. RAS gives one up for dead after a minute without an answer.
    unresponsive: Cohort | None = None
    dead: Cohort | None = None
