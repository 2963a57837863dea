"""The bytes of a record, as csrc/record/layout.h has them. See docs/internals/record-format.md."""

import enum
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Image: TypeAlias = NDArray[np.uint8]
"""A record's bytes, which hold still."""

Words: TypeAlias = NDArray[np.uint64]

Cells: TypeAlias = NDArray[np.uint64]
"""A row of words for each, which NumPy copies much faster than it does a structure."""

SUFFIX = ".commlens"
MIRROR_SUFFIX = ".live"  # of the copy that version 1 kept for other hosts
KEEPER_FD = 3  # by which a keeper has the record's memory
MAGIC = b"\x89COMMLENS\r\n\x1a\n"
VERSION = 3
HEADER_BYTES = 4096
IDENTITY_AT = 256
JOINED_AT = 3136
CELL_BYTES = 56
CELL_WORDS = CELL_BYTES // 8
NO_CELL = 2**32 - 1  # a reference to nothing
MICROSECONDS_FLAG = 2**47  # set in a time offset that was too long for nanoseconds
WHOLE_SHARE = 15  # a sample's share of a CPU has four bits

HEADER = np.dtype(
    [
        ("magic", "S16"),
        ("version", "<u4"),
        ("identity_bytes", "<u4"),
        ("cells", "<u8"),
        ("events", "<u8"),
        ("steps", "<u8"),
        ("heartbeat_ns", "<i8"),
        ("heartbeat_unix_ns", "<i8"),
        ("state", "<u4"),
        ("exit_code", "<i4"),
        ("copy_round", "<u8"),
        ("pause", "<u4"),
        ("sampling", "<u4"),
        ("sampled_ns", "<i8"),
        ("sample_period_ns", "<i8"),
        ("cursor", "<u8"),
        ("claims", "<u8"),
        ("kept_ns", "<i8"),
        ("inode", "<u8"),
        ("keeping", "<u4"),
        ("keeper_pid", "<i4"),
        ("keep_period_ns", "<i8"),
        ("beat_period_ns", "<i8"),
        ("suspended_ns", "<i8"),
        ("resumed_ns", "<i8"),
        ("ended_after_ns", "<i8"),
        ("ended_before_ns", "<i8"),
        ("signal", "<i4"),
        ("unseen", "<u4"),
        ("idle_since_ns", "<i8"),
        ("idle_until_ns", "<i8"),
        ("optimizer_steps", "<u8"),
        ("joins", "<u8"),
        ("irregularities", "<u8"),
    ]
)
JOINED_WORLD = np.dtype([("rank", "<u4"), ("size", "<u4"), ("name", "S48"), ("rendezvous", "S24")])
EVENT = np.dtype(
    [
        ("stamp", "<u8"),
        ("launch_ns", "<i8"),
        ("call", "<u4"),
        ("outcome", "<u4"),
        ("seq", "<u4"),
        ("step", "<u4"),
        ("moment_low", "<u4", (4,)),
        ("moment_high", "<u2", (4,)),
    ]
)
STEPS = np.dtype([("stamp", "<u8"), ("end_ns", "<i8", (6,))])
RANGE = np.dtype(
    [
        ("stamp", "<u8"),
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
        ("name", "<u4"),
        ("thread", "<i4"),
        ("round", "<i8"),
        ("op_round", "<i8"),
        ("optimizer", "<u4"),
        ("reserved", "V4"),
    ]
)
PHASE = np.dtype(
    [
        ("stamp", "<u8"),
        *((name, "<i8") for name in ("start_ns", "end_ns", "device_start_ns", "device_end_ns")),
        ("thread", "<i4"),
        ("optimizer_step", "<u4"),
        ("phase", "u1"),
        ("implied", "u1"),
        ("reserved", "V6"),
    ]
)
SUMMARY = np.dtype(
    [
        ("stamp", "<u8"),
        ("end_ns", "<i8"),
        ("updated_bytes", "<i8"),
        ("optimizer", "<u4"),
        ("events", "<u4"),
        *((name, "<i8") for name in ("bytes", "reduced_bytes", "blocked_ns")),
    ]
)
MILESTONE = np.dtype([("stamp", "<u8"), ("end_ns", "<i8"), ("idle_ns", "<i8"), ("reserved", "V32")])
INCIDENT = np.dtype(
    [
        ("stamp", "<u8"),
        ("span", "<u4"),
        ("steps", "<u4"),
        *((name, "<i8") for name in ("lost_ns", "work_ns", "cause_ns")),
        ("cause", "<u4"),
        ("timed_steps", "<u4"),
        ("reserved", "V8"),
    ]
)
UPDATES = np.dtype(
    [
        ("stamp", "<u8"),
        ("first_ns", "<i8"),
        ("by_hand", "<i8"),
        *((name, "<u4") for name in ("first_step", "steps", "caller", "parameters")),
        *((name, "<u4") for name in ("first_pass", "passes_per_step", "steps_by_hand")),
        *((name, "u1") for name in ("optimizer", "reducer", "is_short", "reserved")),
    ]
)
EXCEPTION = np.dtype(
    [
        ("stamp", "<u8"),
        ("seen_ns", "<i8"),
        ("definition", "<u4"),
        ("is_fatal", "u1"),
        ("reserved", "V35"),
    ]
)
SAMPLES = np.dtype(
    [
        ("stamp", "<u8"),
        ("thread", "<u4"),
        ("stacks", "<u4", (7,)),
        ("shares", "u1", (7,)),
        ("lengths_ms", "u1", (6,)),
        ("reserved", "V3"),
    ]
)
WAIT = np.dtype(
    [
        ("stamp", "<u8"),
        ("since_ns", "<i8"),
        ("seen_ns", "<i8"),
        ("note", "<u4"),
        ("stack", "<u4"),
        ("reserved", "V24"),
    ]
)
SET_UP = np.dtype(
    [
        ("stamp", "<u8"),
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
        ("uses", "<u4", (3,)),
        ("reserved", "V4"),
        ("place", "<i8"),
        ("members", "<i8"),
    ]
)
DEFINITION = np.dtype(
    [
        ("stamp", "<u8"),
        ("next", "<u4"),
        ("length", "<u4"),
        ("users", "<u4"),
        ("uses", "<u4", (3,)),
        ("payload", "V24"),
    ]
)
TOTAL = np.dtype(
    [
        ("stamp", "<u8"),
        ("key", "<u4"),
        ("reserved", "V4"),
        *((name, "<i8") for name in ("events", "bytes", "failed", "timed", "duration_ns")),
    ]
)
KERNEL = np.dtype(
    [
        ("stamp", "<u8"),
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
        ("running_channels", "<u8"),
        ("algorithm", "S16"),
        ("protocol", "S6"),
        ("channels", "<u2"),
    ]
)
LINK = np.dtype(
    [
        ("stamp", "<u8"),
        ("moved_ns", "<i8"),
        ("bytes", "<i8"),
        ("peer", "<i4"),
        ("nccl_peer", "<i4"),
        ("steps", "<u4"),
        ("steps_done", "<u4"),
        ("channel", "u1"),
        ("sends", "u1"),
        ("waiting_for", "u1"),
        ("reserved", "V13"),
    ]
)


class State(enum.IntEnum):
    """What the process itself last wrote about its state. A killed one stays RUNNING."""

    RUNNING = 0
    EXITED = 1
    SAVED = 2


class Keeping(enum.IntEnum):
    """Whether a keeper copies the record from its process's memory into this file."""

    NONE = 0
    LIVE = 1
    BEHIND = 2  # the disk has no room for the newest events
    FINAL = 3  # the process has ended


class Pause(enum.IntEnum):
    """Whether the job has ever switched the recording off, and whether it is off now."""

    NEVER = 0
    EARLIER = 1
    NOW = 2


class Sampling(enum.IntEnum):
    """Whether the stack sampler runs, or else why not."""

    ON = 1
    WITHOUT_WAITS = 2  # the kernel doesn't count the time that a thread waits for a CPU
    FORBIDDEN = 3
    UNKNOWN_PYTHON = 4
    OFF = 5


class Kind(enum.IntEnum):
    """What a cell holds. It is in the lowest bits of the stamp."""

    EMPTY = 0
    EVENT = 1
    DEFINITION = 2
    CONTINUATION = 3
    MARK = 4
    CLAIMED = 5
    KERNEL = 6
    LINK = 7


class MarkerKind(enum.IntEnum):
    """What a cell of the kind MARK holds. Version 1 has only steps."""

    STEPS = 0
    RANGE = 1
    SAMPLES = 2
    SET_UP = 3
    PHASE = 4
    SUMMARY = 5
    MILESTONE = 6
    INCIDENT = 7
    UPDATES = 8
    EXCEPTION = 9
    WAIT = 10


class BlockedOn(enum.IntEnum):
    """What kind of thing a thread was seen to wait for."""

    UNKNOWN = 0
    CHILD = 1
    FILE_LOCK = 2
    STORE = 3
    PEER = 4  # the other end of a TCP connection
    READ = 5
    WRITE = 6
    POLL = 7
    THREAD_LOCK = 8  # which only a thread of the same process can release
    SHARED_LOCK = 9


class Stage(enum.IntEnum):
    """How far the caller has got with an op. Before version 3 it is always unknown."""

    UNKNOWN = 0
    DISPATCHING = 1
    UNWAITED = 2
    WAITED = 3


STATUSES = ("pending", "ok", "failed")
TIMINGS = ("future", "observed", "device", "kernel", "launch")
MOMENTS = ("start_ns", "end_ns", "blocked_start_ns", "blocked_end_ns")
ORIGINS = ("c10d", "graph", "nccl")
PHASES = ("data", "forward", "backward", "optimizer")
WAITING_FOR = (None, "gpu", "peer", "network")
PENDING, OK, FAILED = range(len(STATUSES))


class Bits(NamedTuple):
    """A run of bits in a cell's stamp."""

    shift: int
    width: int

    @property
    def mask(self) -> np.uint64:
        return np.uint64((2**self.width - 1) << self.shift)

    def of(self, stamps: Words) -> NDArray[np.int64]:
        values = np.asarray(stamps >> np.uint64(self.shift)).view(np.int64)
        if self.shift + self.width < 64:
            values &= 2**self.width - 1
        return values


KIND = Bits(0, 3)
STATUS = Bits(3, 2)
TIMING = Bits(5, 3)
HAS_MOMENT = {name: Bits(8 + index, 1) for index, name in enumerate(MOMENTS)}
HAS_SEQ = Bits(12, 1)
HAS_SOURCE = Bits(13, 1)
FUTURE_TAKEN = Bits(15, 1)
IS_DOUBTFUL = Bits(12, 1)  # these two of a kernel note
IS_READY = Bits(13, 1)
IS_TOTAL = Bits(3, 1)
COUNT = Bits(3, 3)
MARK = Bits(8, 4)
NUMBER = Bits(16, 48)
CALL_WIDTH = 29  # of an event's `call`. One bit that says it was abandoned, and its stage, follow
