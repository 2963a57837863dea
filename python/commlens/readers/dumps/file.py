"""Decodes one Flight Recorder dump, a pickle or JSON. Nothing in it is ever run."""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from commlens.errors import InputError
from commlens.readers.common import Instant, Shapes
from commlens.readers.files import check_containers, naming, whole_content
from commlens.readers.progress import Tick
from commlens.record.fields import Int64

MAX_NESTING = 100  # containers that are open at once; a real dump has fewer than ten
# A pickle can refer to one list many times over. Real dumps share only their frames and names.
_FREE_VALUES, _VALUES_PER_BYTE = 1_000_000, 4


class Frame(msgspec.Struct, gc=False):
    """One frame of the stack that launched an op, from Python or C++."""

    filename: str = ""
    line: int = 0
    name: str = ""


class Entry(msgspec.Struct, gc=False):
    """One op in the Flight Recorder's buffer. The fields have torch's names."""

    profiling_name: str
    time_created_ns: Instant
    record_id: Int64 = 0
    pg_id: Int64 = 0
    process_group: list[str] = []  # its name and description
    collective_seq_id: Int64 | None = None
    p2p_seq_id: Int64 | None = None
    seq_id: Int64 | None = None  # before the two were told apart
    input_sizes: Shapes = []
    output_sizes: Shapes = []
    input_dtypes: list[str] = []
    output_dtypes: list[str] = []
    state: str = "scheduled"
    retired: bool = False
    duration_ms: float | None = None
    time_discovered_started_ns: Instant | None = None
    time_discovered_completed_ns: Instant | None = None
    frames: list[Frame] = []

    @property
    def closes_batch(self) -> bool:
        """An uneven all-gather or reduce-scatter is a batch too, whose end is named after it."""
        stem, coalesced, rest = self.profiling_name.partition(":")[2].rpartition("coalesced")
        return bool(coalesced) and not rest and (not stem or stem.isupper())

    @property
    def group_name(self) -> str:
        return self.process_group[0] if self.process_group else str(self.pg_id)


class GroupConfig(msgspec.Struct):
    """A process group's description and members, which may be a list written as text."""

    desc: str = ""
    ranks: str | list[Int64] = ""


class GroupStatus(msgspec.Struct):
    """How far this rank had got in a process group, by sequence number."""

    last_enqueued_collective: Int64 = -1
    last_completed_collective: Int64 = -1


class Dump(msgspec.Struct):
    """The parts of one rank's dump that commlens uses."""

    entries: list[Entry] = []
    pg_config: dict[str, GroupConfig] = {}
    pg_status: dict[str, GroupStatus] = {}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(f"it is a pickle that names {module}.{name}, which a dump never does")


def read_dump(path: Path, tick: Tick) -> Dump:
    with naming(path):
        data = whole_content(path, tick)
        try:
            if data.startswith(b"\x80"):
                check_containers(data, b"]})")
                content = _unpickle(bytes(data))
                _check_expansion(content, _FREE_VALUES + _VALUES_PER_BYTE * len(data))
                return msgspec.convert(content, Dump, strict=False)
            check_containers(data, b"[{")
            return msgspec.json.decode(data, type=Dump, strict=False)
        except (
            ValueError,
            TypeError,
            AttributeError,
            OverflowError,
            IndexError,
            pickle.PickleError,
        ) as error:
            short = any(
                word in str(error) for word in ("truncated", "exhausted", "only", "not enough")
            )
            raise InputError("it is truncated" if short else f"it is damaged ({error})") from error


def _unpickle(data: bytes) -> Any:
    """Checks the opcodes first, since one wrong byte in an index makes pickle ask for gigabytes."""
    depth = 0
    for opcode, argument, position in pickletools.genops(data):
        if "PUT" in opcode.name and (argument or 0) > (position or 0):
            raise ValueError("an index is out of range")
        depth += (opcode.name == "MARK") - (pickletools.markobject in opcode.stack_before)
        if depth > MAX_NESTING:
            raise RecursionError
    return _PlainUnpickler(io.BytesIO(data)).load()


def _check_expansion(content: Any, limit: int) -> None:
    sizes: dict[int, int] = {}

    def size_of(value: Any) -> int:
        if isinstance(value, str | bytes):
            return 1 + len(value) // 64
        if not isinstance(value, list | tuple | dict | set | frozenset):
            return 1
        if id(value) not in sizes:
            parts = value.values() if isinstance(value, dict) else value
            sizes[id(value)] = 1 + sum(map(size_of, parts))
        return sizes[id(value)]

    if size_of(content) > limit:
        raise InputError(f"it expands past the limit of {limit:,} values for a pickle of its size")
