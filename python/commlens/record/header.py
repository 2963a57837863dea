"""Who wrote a record, and whether it can be read at all."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from commlens.errors import InputError
from commlens.record import layout
from commlens.record.fields import MAX_RANKS, Int64, Size, text

MAX_RECORD_BYTES = 16 * 2**30  # the most that COMMLENS_BUFFER_MB allows
_READING_NS = 20_000_000  # for which a thread may be held up between reading the two clocks
_NAMES = layout.HEADER.names or ()


class _Identity(msgspec.Struct, array_like=True):
    id: bytes
    rank: Size
    world_size: Size
    host: bytes
    pid: Int64
    parent_pid: Int64
    boot_id: bytes
    time_namespace_offset_ns: Int64
    started_unix_ns: Int64
    created_ns: Int64
    created_unix_ns: Int64
    rendezvous: bytes
    restart: Int64
    late_import: bool
    pid_namespace: Int64 = 0
    address: bytes = b""
    job_id: bytes = b""
    run_ids: bytes = b""
    hardware_queues: Int64 = 0
    scheduler_job: bytes = b""
    name: bytes = b""
    is_ray_worker: bool = False


_IDENTITY = msgspec.msgpack.Decoder(_Identity)


class JoinedWorld(NamedTuple):
    """A further world of a process's: a group that it made without `init_process_group`."""

    rank: int
    size: int
    name: str
    rendezvous: str  # only the start of a long one


class Header(msgspec.Struct, frozen=True, gc=False):
    """Who wrote a record, how far it has got, and what became of its process.

    It has the fields of `_Identity` in their order, and then those of `layout.HEADER`.
    """

    id: str
    rank: int
    world_size: int
    host: str
    pid: int
    parent_pid: int
    boot_id: str
    time_namespace_offset_ns: int
    started_unix_ns: int  # the process
    created_ns: int  # the record, on the events' clock
    created_unix_ns: int  # the same instant
    rendezvous: str
    restart: int
    late_import: bool
    pid_namespace: int
    address: str  # of the rendezvous, as this process has it
    job_id: str  # the scheduler's and the launcher's
    run_ids: str  # of each `commlens run` that it was under, joined by dashes
    hardware_queues: int  # of its GPU, or 0 if that was not recorded
    scheduler_job: str  # the same for all worlds of a job
    name: str  # of what the process is, such as an actor's class; empty in older records
    is_ray_worker: bool
    version: int
    cells: int
    events: int
    steps: int
    heartbeat_ns: int
    heartbeat_unix_ns: int
    state: layout.State
    exit_code: int | None
    copy_round: int
    pause: layout.Pause
    sampling: layout.Sampling | None  # None if its writer had no sampler
    sampled_ns: int
    sample_period_ns: int
    cursor: int  # these two are 0 in version 1
    claims: int
    kept_ns: int
    inode: int
    keeping: layout.Keeping
    keeper_pid: int
    keep_period_ns: int
    beat_period_ns: int  # from here on, 0 means that it isn't known
    suspended_ns: int
    resumed_ns: int
    ended_after_ns: int  # these three are of a process that did not record its exit
    ended_before_ns: int
    signal: int
    unseen: int  # bits, as in commlens.unseen
    idle_since_ns: int  # its newest time in `commlens.idle()`
    idle_until_ns: int  # 0 while that lasts
    optimizer_steps: int
    joins: int  # how often `joined` has changed
    irregularities: int  # counts what may be a silent fault
    joined: tuple[JoinedWorld, ...] = ()

    @property
    def seen_ns(self) -> int:
        """The last time at which the process is known to have been alive."""
        return max(self.heartbeat_ns, self.ended_after_ns)

    @property
    def started_ns(self) -> int:
        """When the process started, on the events' clock."""
        return self.created_ns - (self.created_unix_ns - self.started_unix_ns)

    @property
    def unix_offset_ns(self) -> int:
        """From the events' clock to the host's wall clock. It stays the same unless that is set."""
        first_ns = self.created_unix_ns - self.created_ns
        latest_ns = self.heartbeat_unix_ns - self.heartbeat_ns
        return first_ns if abs(latest_ns - first_ns) < _READING_NS else latest_ns

    @property
    def has_ended(self) -> bool:
        """As far as the record itself tells."""
        return self.state == layout.State.EXITED or self.keeping is layout.Keeping.FINAL

    @property
    def lag_ns(self) -> int:
        """For how long after it was last seen a live process may have gone on."""
        return 2 * (self.keep_period_ns + self.beat_period_ns)

    @property
    def is_being_kept(self) -> bool:
        """A keeper wrote it, and had yet to make its last copy."""
        return self.keeping in (layout.Keeping.LIVE, layout.Keeping.BEHIND)

    @property
    def record_bytes(self) -> int:
        return layout.HEADER_BYTES + self.cells * layout.CELL_BYTES


def parse_header(start: bytes) -> Header:
    """Takes a file's first bytes. The `InputError` leaves it to the caller to name the file."""
    _check_format(start)
    fixed = np.frombuffer(start, layout.HEADER, count=1).item()
    raw: dict[str, Any] = dict(zip(_NAMES, fixed, strict=True))
    del raw["magic"]
    packed = start[layout.IDENTITY_AT : layout.HEADER_BYTES][: raw.pop("identity_bytes")]
    try:
        identity = _IDENTITY.decode(packed)
        raw["state"] = layout.State(raw["state"])
        raw["pause"], raw["keeping"] = layout.Pause(raw["pause"]), layout.Keeping(raw["keeping"])
        raw["sampling"] = layout.Sampling(raw["sampling"]) if raw["sampling"] else None
    except (msgspec.DecodeError, RecursionError, ValueError) as error:
        raise InputError(f"its header is damaged ({error})") from error
    if identity.rank >= identity.world_size or max(raw["events"], raw["steps"]) >= 2**48:
        raise InputError("its header is damaged (a count is out of range)")
    raw["exit_code"] = raw["exit_code"] if raw["exit_code"] >= 0 else None
    raw["joined"] = _joined(start) if raw["joins"] else ()
    values: list[Any] = [
        text(each) if isinstance(each, bytes) else each
        for each in msgspec.structs.astuple(identity)
    ]
    header = Header(*values, **raw)
    if abs(header.unix_offset_ns) >= 2**62 or header.cursor >= 2**32:
        raise InputError("its header is damaged (a time or place is out of range)")
    if header.record_bytes > MAX_RECORD_BYTES:
        raise InputError("its header is damaged (it claims more than the limit of 16 GiB)")
    return header


def _joined(start: bytes) -> tuple[JoinedWorld, ...]:
    rows = np.frombuffer(start[layout.JOINED_AT : layout.HEADER_BYTES], layout.JOINED_WORLD)
    return tuple(
        JoinedWorld(rank, size, text(name), text(rendezvous))
        for rank, size, name, rendezvous in rows.tolist()
        if rank < size <= MAX_RANKS
    )


def check_size(header: Header, actual_bytes: int) -> None:
    if actual_bytes < header.record_bytes:
        raise InputError(f"it is truncated: {actual_bytes:,} of {header.record_bytes:,} bytes")


def _check_format(start: bytes) -> None:
    if not start:
        raise InputError("it is empty")
    if start.startswith(b"\x1f\x8b"):
        raise InputError("it is compressed with gzip; decompress it first")
    if not layout.MAGIC.startswith(start[: len(layout.MAGIC)]):
        if b"COMMLENS" in start[:16]:
            raise InputError("it was changed by being copied as text; copy it again as binary")
        raise InputError("it is not a commlens record")
    # Before the length, since a later version's header may be shorter.
    version = int.from_bytes(start[16:20], "little")
    if version > layout.VERSION:
        raise InputError(
            f"it has format version {version}, newer than this commlens reads "
            f"({layout.VERSION}); upgrade commlens"
        )
    if len(start) < layout.HEADER_BYTES:
        raise InputError(f"it is truncated: {len(start):,} bytes, less than a header")
    if version == 0:
        raise InputError("its header is damaged (there is no format version 0)")
