"""What is known of each process of a job: where it ran, and what became of it."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from commlens.record.exceptions import NotedException
from commlens.record.history import RankIncident
from commlens.record.layout import Pause, Sampling
from commlens.record.set_up import SetUp
from commlens.record.updates import UpdateRun

_STOPPED_S = 0.5  # without a heartbeat; csrc/record/heartbeat.h has the same limit
_POLLING_NS = 100_000_000  # a loop that polls for work may just have been between two polls


class ProcessState(str, enum.Enum):
    """What had become of a process when it was read."""

    RUNNING = "running"
    STOPPED = "stopped"  # by a signal or a debugger
    EXITED = "exited"
    KILLED = "killed"
    SAVED = "saved"  # all that there is, is a copy that was made at some time
    NO_RECORD = "no_record"


class Elsewhere(NamedTuple):
    """What a process does in its other worlds."""

    launch_ns: int | None  # of its last op there
    is_waiting: bool  # its newest op of all is there, and has not ended


@dataclass(frozen=True)
class Process:
    """One process of a job: its rank, host and clock, and how it ended if it has.

    Most fields are known only from a record, and keep their defaults for other inputs.
    """

    rank: int
    host: str
    clock: str  # the same for processes that share one
    state: ProcessState = ProcessState.SAVED
    pid: int | None = None
    exit_code: int | None = None
    seen_ns: int | None = None  # its last sign of life
    end_error_s: float = 0  # how much later than that a killed one may have died
    is_end_exact: bool = False  # its keeper saw it die, and those two don't rest on a heartbeat
    signal: int | None = None  # that killed it
    suspended_ns: int = 0  # how long it has been stopped or frozen, in all
    resumed_ns: int = 0  # when it last went on after that
    unix_offset_ns: int = 0  # from its events' times to its host's Unix time
    steps: int = 0  # that it has marked
    dropped: int = 0  # events
    pause: Pause = Pause.NEVER
    sampling: Sampling | None = None  # None if its input can't have samples
    world_size: int | None = None  # these two as it has them
    rendezvous: str = ""
    set_up: SetUp = SetUp()
    lag_s: float = 0  # how much of its end may be missing, if no last copy of its record was made
    is_silent: bool = False  # it counts as killed only since its file has stopped changing
    has_one_queue: bool = False  # all streams of its GPU share one hardware queue
    unseen: tuple[str, ...] = ()  # ways of communicating that it uses, and that aren't recorded
    hidden_share: float | None = None  # of its GPU's communication, if its other kernels are known
    name: str | None = None  # as in "Trainer rank 0", in a job of several worlds
    started_ns: int | None = None
    is_ray_worker: bool = False
    idle_ns: tuple[int, int] | None = None  # its newest time in `commlens.idle()`, up to `seen_ns`
    elsewhere: Elsewhere | None = None  # None if it is in one world
    incidents: tuple[RankIncident, ...] = ()
    updates: tuple[UpdateRun, ...] = ()
    exception: NotedException | None = None

    @property
    def is_idle(self) -> bool:
        """Whether it had said that it was waiting for work, when it was last seen."""
        return self.idle_ns is not None and (self.seen_ns or 0) - self.idle_ns[1] < _POLLING_NS

    def awake_s(self, from_ns: int, to_ns: int) -> float:
        """The time in between, less all of it in which the process may have been suspended."""
        suspended_ns = min(self.suspended_ns, self.resumed_ns - from_ns)
        return max(to_ns - from_ns - suspended_ns * (from_ns < self.resumed_ns <= to_ns), 0) / 1e9

    @property
    def is_live_copy(self) -> bool:
        """Its record ends while it ran, so it may have died since."""
        return self.state is ProcessState.SAVED and self.lag_s > 0

    @property
    def was_stopped(self) -> bool:
        """Whether a signal or a debugger had stopped it when it was last seen."""
        return self.state is ProcessState.STOPPED or self.end_error_s > _STOPPED_S

    @property
    def is_sampled(self) -> bool:
        return self.sampling in (Sampling.ON, Sampling.WITHOUT_WAITS)


@dataclass(frozen=True)
class RankProcess:
    """The few facts about a process that results and their JSON show."""

    rank: int
    host: str | None
    pid: int | None
    device: str | None  # of its ops, and a GPU if it used one
    name: str | None = None
