"""What a job's logs say of how it failed, and of how NCCL had connected its ranks."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from commlens.tables.ras import RasStatus

# The `op` of a wait that is in none of torch's ops.
BATCH = "a batch of ops"  # of sends and recvs, mostly, which each rank numbers by itself
SET_UP = "the set-up of a communicator"


@dataclass(frozen=True)
class Timeout:
    """An op that a rank gave up on. ProcessGroupNCCL says far more of it than nccl2 and Gloo."""

    rank: int
    op: str | None = None
    waited_s: float | None = None
    seq: int | None = None
    elements: tuple[int, int] | None = None  # that went in and came out
    group: str | None = None  # as torch names it
    label: str | None = None
    group_rank: int | None = None
    site: str | None = None
    # The op fails at once when a peer's process ends, so no rank waits in it past the others' end.
    fails_with_peers: bool = False


@dataclass(frozen=True)
class Counts:
    """The numbers of the last ops of a group that a rank had launched, started and finished.

    torch numbers collectives and messages apart, and each count is of whichever came last.
    """

    rank: int
    group: str | None
    label: str | None
    launched: int
    finished: int
    started: int | None = None  # on the GPU, which torch follows only if it times ops


@dataclass(frozen=True)
class Failure:
    """An exception of the job's own, or the end of a process as its launcher reported it."""

    rank: int | None  # None if the launcher knows the process only by `name`
    text: str  # as in "was ended by SIGKILL"
    is_cause: bool  # it came before any timeout, and is not how a timeout ends a process
    is_signal: bool = False
    name: str | None = None
    site: str | None = None


class Mismatch(NamedTuple):
    """A backend's own complaint that ranks made an op differently."""

    rank: int | None  # that complained, which need not be the one that is wrong
    field: str
    text: str


class Path(enum.Enum):
    """The kinds of way by which NCCL moves data from one GPU to another."""

    DIRECT = enum.auto()  # NVLink or PCIe
    HOST_MEMORY = enum.auto()
    SOCKETS = enum.auto()
    STAGED_RDMA = enum.auto()  # copied through host memory at both ends
    GPU_DIRECT_RDMA = enum.auto()


@dataclass
class Host:
    """What the processes of one host printed under NCCL_DEBUG=INFO."""

    versions: set[str] = field(default_factory=set)
    networks: set[str] = field(default_factory=set)  # as NCCL names them, such as IB
    paths: set[Path] = field(default_factory=set)
    settings: dict[str, str] = field(default_factory=dict)  # from the environment
    lacks_infiniband: bool = False


class NetworkError(NamedTuple):
    """A warning of NCCL's that a transfer or a port failed."""

    host: str
    rank: int | None
    peer: str | None  # its host or address
    text: str


class UnfinishedSetUp(NamedTuple):
    """A communicator of the whole job, whose set-up these ranks began and none finished."""

    size: int
    ranks: tuple[int, ...]


@dataclass
class Network:
    """How NCCL connected a job. Ranks, rings and links are of its communicator of all ranks."""

    hosts: dict[str, Host] = field(default_factory=dict)
    spans_hosts: bool = False
    size: int = 0  # of the largest communicator
    rank_hosts: dict[int, str] = field(default_factory=dict)
    rank_pids: dict[int, int] = field(default_factory=dict)
    rings: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by channel
    transports: dict[tuple[int, int], str] = field(default_factory=dict)  # by sender and receiver
    errors: list[NetworkError] = field(default_factory=list)
    unfinished: UnfinishedSetUp | None = None


@dataclass
class Log:
    """All that was read from the logs of one run of a job. Ranks are global ones."""

    world_size: int = 0  # at least
    size_is_stated: bool = False
    has_gaps: bool = False  # some ranks' output is known to be missing
    timeouts: list[Timeout] = field(default_factory=list)  # each rank's first in each group
    counts: list[Counts] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)
    cut_off: set[int] = field(default_factory=set)  # ranks that lost their connection to a peer
    named_absent: set[int] = field(default_factory=set)  # by a monitored barrier
    terminated: set[int] = field(default_factory=set)  # still alive when the launcher gave up
    hosts: dict[int, str] = field(default_factory=dict)  # by rank
    network: Network = field(default_factory=Network)
    ras: list[RasStatus] = field(default_factory=list)  # in the order in which they were read

    @property
    def shows_a_failure(self) -> bool:
        found = (self.timeouts, self.counts, self.failures, self.mismatches, self.cut_off)
        return any((*found, self.named_absent, self.network.errors, self.network.unfinished))
