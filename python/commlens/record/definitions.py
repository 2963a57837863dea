"""Reads what a record stores once and its events refer to."""

import contextlib
import functools
import struct
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec

from commlens.record import layout
from commlens.record.callers import caller_fields
from commlens.record.fields import MAX_RANKS, Int64, Size, text
from commlens.record.header import Header
from commlens.record.layout import Image, Kind
from commlens.record.stacks import Frame, Stack, stack_of

_HEAD = struct.Struct("<QII4x3I24s")
_CONTINUATION = struct.Struct("<QI44s")

_MOST_FRAMES = 256  # as the writer has it

_T = TypeVar("_T")


class DamagedError(Exception):
    """A reference leads to something that is not the definition it should be."""


class _PackedCall(msgspec.Struct, array_like=True):
    op: bytes
    variant: bytes
    backend: bytes
    device: bytes
    dtype: bytes | None
    reduce_op: bytes | None
    async_op: bool
    peer: Int64 | None
    tag: Int64 | None
    root: Int64 | None
    size_bytes: Int64  # not `bytes`, which from Python 3.14 would hide the type above
    origin: Annotated[int, msgspec.Meta(ge=0, lt=len(layout.ORIGINS))]
    input_shapes: list[list[Int64]] | None = None
    output_shapes: list[list[Int64]] | None = None
    input_splits: list[Int64] | None = None
    output_splits: list[Int64] | None = None
    stream: Int64 | None = None
    exception_type: bytes | None = None
    exception_site: bytes | None = None
    tracks_grad: bool = False
    exception_function: bytes | None = None


class _PackedException(msgspec.Struct, array_like=True):
    type: bytes
    site: bytes | None
    function: bytes | None


class PackedParameters(msgspec.Struct, array_like=True):
    """What one step of an optimizer updated. `UpdateRun` says what each field is."""

    hooked: Int64
    plain: Int64
    assigned: Int64
    tensors: Int64
    shapes: list[list[Int64]]


class _PackedGroup(msgspec.Struct, array_like=True):
    id: bytes
    label: bytes
    rank: Size
    size: Size
    generation: Size
    seq_aligned: bool
    runs: list[Int64] | None
    world: bytes | None = None


class _PackedTotal(msgspec.Struct, array_like=True):
    op: bytes
    backend: bytes


class _PackedSetUp(msgspec.Struct, array_like=True):
    op: bytes
    address: bytes | None
    size: Size
    runs: list[Int64] | None


class _PackedFile(msgspec.Struct, array_like=True):
    path: bytes
    library_at: Size | None


class _PackedLine(msgspec.Struct, array_like=True):
    number: Int64


class _PackedPlace(msgspec.Struct, array_like=True):
    file: bytes
    line: Int64
    function: bytes


class _PackedThread(msgspec.Struct, array_like=True):
    name: bytes
    id: Int64


class PackedWait(msgspec.Struct, array_like=True):
    """The part of a `WaitNote` that is stored as a definition."""

    pid: Size
    blocked_on: Size
    target: bytes
    awaited: list[Size]
    parent: Size
    name: bytes
    state: bytes
    threads: Size
    exit_status: Int64
    forked: bool


_DECODERS: "dict[type, msgspec.msgpack.Decoder[Any]]" = {
    kind: msgspec.msgpack.Decoder(kind)
    for kind in (
        _PackedCall,
        _PackedException,
        PackedParameters,
        _PackedGroup,
        _PackedTotal,
        _PackedSetUp,
        _PackedFile,
        _PackedLine,
        _PackedPlace,
        _PackedThread,
        PackedWait,
        bytes,
    )
}


@dataclass(frozen=True)
class Group:
    """A process group, as one rank recorded it."""

    id: str
    label: str
    rank: int  # the writer's global rank
    size: int
    generation: int
    seq_aligned: bool
    member_runs: tuple[range, ...] | None  # global ranks, in the group's order
    world: str | None  # its name, if it is a world of its own


class Definitions:
    """Decodes the calls, groups, stacks and texts of one record, by the cell where each begins.

    Every method may raise `DamagedError`. Together they read each cell at most once.
    """

    def __init__(self, image: Image, header: Header) -> None:
        self._cells = image[layout.HEADER_BYTES :].data
        self._rank, self._events = header.rank, header.events
        self._knows_grad = header.version >= 3  # a call that tracks none leaves the field out
        self._visited = bytearray(len(self._cells) // layout.CELL_BYTES)
        self._shared: dict[tuple[int, type], Any] = {}
        self._frames: dict[int, tuple[Frame, int]] = {}  # with the cell of the next one out
        self._stacks: dict[int, Stack | None] = {}
        self.groups: dict[int, Group] = {}

    def call(self, cell: int) -> dict[str, Any]:
        """The fields that all events of this call share."""
        packed, (group_cell, caller, region) = self._read(cell, _PackedCall)
        group, op, dtype = self._group(group_cell), text(packed.op), text(packed.dtype)
        site, stack, thread, module = self.caller(caller)
        return {
            "op": op,
            "variant": text(packed.variant),
            "backend": text(packed.backend),
            "device": text(packed.device),
            "dtype": dtype,
            "reduce_op": text(packed.reduce_op),
            "async_op": packed.async_op,
            "peer": packed.peer,
            "tag": packed.tag,
            "root": packed.root,
            "input_shapes": packed.input_shapes,
            "output_shapes": packed.output_shapes,
            "input_splits": packed.input_splits,
            "output_splits": packed.output_splits,
            "stream": packed.stream,
            "exception_type": text(packed.exception_type),
            "exception_site": text(packed.exception_site),
            "exception_function": text(packed.exception_function),
            "tracks_grad": packed.tracks_grad if self._knows_grad else None,
            "bytes": packed.size_bytes,
            "origin": layout.ORIGINS[packed.origin],
            "rank": group.rank if group else self._rank,
            "group_id": group and group.id,
            "group": group and group.label,
            "group_size": group and group.size,
            "world": group and group.world,
            "seq_aligned": group is not None and group.seq_aligned,
            **caller_fields(site, stack, thread, op, dtype),
            "module": module,
            "region": self.text(region),
        }

    def caller(self, cell: int) -> tuple[str | None, Stack | None, str | None, str | None]:
        """The site, the stack, the thread and the module."""
        if cell == layout.NO_CELL:
            return None, None, None, None
        site, (stack, thread, module) = self._read_shared(cell, bytes)
        return text(site) or None, self.stack(stack), self.text(thread), self.text(module)

    def set_up(self, cell: int) -> tuple[str, str | None, int, tuple[range, ...]]:
        """The function, the address, the world's size, and the members."""
        packed = self._read_shared(cell, _PackedSetUp)[0]
        members = (range(packed.size),) if packed.runs is None else _ranges(packed.runs)
        if any(
            run and not (0 <= min(run[0], run[-1]) <= max(run[0], run[-1]) < MAX_RANKS)
            for run in members
        ):
            raise DamagedError
        return text(packed.op), text(packed.address), packed.size, members

    def total(self, cell: int) -> dict[str, Any]:
        """What a total counts."""
        packed, (group_cell, _, _) = self._read(cell, _PackedTotal)
        group = self._group(group_cell)
        return {
            "process": self._rank,
            "op": text(packed.op),
            "backend": text(packed.backend),
            "group_id": group and group.id,
            "group": group and group.label,
            "group_size": group and group.size,
        }

    def text(self, cell: int) -> str | None:
        return None if cell == layout.NO_CELL else text(self._read_shared(cell, bytes)[0])

    def exception(self, cell: int) -> tuple[str, str | None, str | None]:
        """Its type, the line that raised it, and that line's function."""
        packed = self._read_shared(cell, _PackedException)[0]
        return text(packed.type), text(packed.site), text(packed.function)

    def parameters(self, cell: int) -> PackedParameters:
        return self._read(cell, PackedParameters)[0]

    def place(self, cell: int) -> Frame:
        """The cause of an incident. Its file may lack the start of its path."""
        packed = self._read_shared(cell, _PackedPlace)[0]
        return _frame_of(packed.file, None, packed.line, packed.function)

    def thread(self, cell: int) -> tuple[int, str]:
        """Its id and its name."""
        packed = self._read_shared(cell, _PackedThread)[0]
        return packed.id, text(packed.name)

    def wait(self, cell: int) -> PackedWait:
        return self._read_shared(cell, PackedWait)[0]

    def stack(self, cell: int) -> Stack | None:
        """Takes its innermost frame. Unlike the rest, it gives None for one that is damaged."""
        if cell not in self._stacks:
            frames: list[Frame] = []
            self._stacks[cell], outer = None, cell
            with contextlib.suppress(DamagedError):
                while outer != layout.NO_CELL and len(frames) < _MOST_FRAMES:
                    frame, outer = self._frames.get(outer) or self._frame(outer)
                    frames.append(frame)
                self._stacks[cell] = stack_of(frames) if frames else None
        return self._stacks[cell]

    @property
    def stacks(self) -> dict[int, Stack]:
        """Those that have been read, by id."""
        return {stack.id: stack for stack in self._stacks.values() if stack}

    def _frame(self, cell: int) -> tuple[Frame, int]:
        line, (outer, function, _) = self._read(cell, _PackedLine)
        name, (file_cell, _, _) = self._read_shared(function, bytes)
        file = self._read_shared(file_cell, _PackedFile)[0]
        self._frames[cell] = _frame_of(file.path, file.library_at, line.number, name), outer
        return self._frames[cell]

    def _read_shared(self, cell: int, kind: type[_T]) -> tuple[_T, list[int]]:
        if (cell, kind) not in self._shared:
            self._shared[cell, kind] = self._read(cell, kind)
        return self._shared[cell, kind]  # type: ignore[no-any-return]

    def _group(self, cell: int) -> Group | None:
        if cell != layout.NO_CELL and cell not in self.groups:
            packed, _ = self._read(cell, _PackedGroup)
            self.groups[cell] = Group(
                id=text(packed.id),
                label=text(packed.label),
                rank=packed.rank,
                size=packed.size,
                generation=packed.generation,
                seq_aligned=packed.seq_aligned,
                member_runs=None if packed.runs is None else _ranges(packed.runs),
                world=text(packed.world),
            )
        return self.groups.get(cell)

    def _read(self, cell: int, kind: type[_T]) -> tuple[_T, list[int]]:
        cell, length, *uses, payload = self._visit(cell, _HEAD, Kind.DEFINITION)
        parts = [payload]
        while cell != layout.NO_CELL:
            cell, payload = self._visit(cell, _CONTINUATION, Kind.CONTINUATION)
            parts.append(payload)
        try:
            return _DECODERS[kind].decode(b"".join(parts)[:length]), uses
        except (msgspec.DecodeError, RecursionError) as error:
            raise DamagedError from error

    def _visit(self, cell: int, fields: struct.Struct, kind: Kind) -> list[Any]:
        if cell >= len(self._visited) or self._visited[cell]:
            raise DamagedError
        stamp, *values = fields.unpack_from(self._cells, cell * layout.CELL_BYTES)
        # A definition newer than the header took this cell while a live record was being copied.
        if stamp % 2**layout.KIND.width != kind or stamp >> layout.NUMBER.shift > self._events:
            raise DamagedError
        self._visited[cell] = True
        return values


@functools.lru_cache(maxsize=2**14)
def _frame_of(path: bytes, library_at: int | None, line: int, function: bytes) -> Frame:
    library = None if library_at is None else text(path[library_at:])
    # A qualified name, as in "main.<locals>.Block.forward".
    *_, owner, name = f".{text(function)}".split(".")
    if not owner.isidentifier():
        return Frame(text(path), line, name if owner == "<locals>" else text(function), library)
    return Frame(text(path), line, name, library, owner)


def _ranges(runs: list[int]) -> tuple[range, ...]:
    try:
        triples = zip(runs[::3], runs[1::3], runs[2::3], strict=True)
        return tuple(range(first, first + step * count, step) for first, step, count in triples)
    except ValueError as error:
        raise DamagedError from error
