"""Reads what a record stores once and its events refer to."""

import contextlib
import functools
import struct
import weakref
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from commlens.record import layout
from commlens.record.calls import Arguments, Call, Caller, CallGroup, caller_of
from commlens.record.fields import MAX_RANKS, Int64, Size, text
from commlens.record.header import Header
from commlens.record.layout import Image, Kind
from commlens.record.stacks import Frame, Stack, stack_of

_HEAD = struct.Struct("<QII4x3I24s")
_CONTINUATION = struct.Struct("<QI44s")

_MOST_FRAMES = 256  # as the writer has it

_KIND_MASK, _NUMBER_SHIFT = int(layout.KIND.mask), layout.NUMBER.shift
_DEFINITION, _CONTINUES = Kind.DEFINITION.value, Kind.CONTINUATION.value

# By whether the record's format says what tracks gradients, and then by payload. An entry lasts
# while some call that was read from any record is in use.
_ARGUMENTS: "tuple[weakref.WeakValueDictionary[bytes, Arguments], ...]" = (
    weakref.WeakValueDictionary(),
    weakref.WeakValueDictionary(),
)
_name: Callable[[bytes | None], Any] = functools.lru_cache(maxsize=1024)(text)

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


class Group(NamedTuple):
    """What one rank recorded of a process group, beyond what its calls have."""

    id: str
    generation: int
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
        self._call_groups = {layout.NO_CELL: CallGroup(header.rank)}
        self._callers: dict[tuple[int, int, str, str | None], Caller] = {}
        self.groups: list[Group] = []

    def call(self, cell: int) -> Call:
        payload, (group_cell, caller_cell, region) = self._payload(cell)
        known = _ARGUMENTS[self._knows_grad]
        if (arguments := known.get(payload)) is None:
            packed = _unpacked(payload, _PackedCall)
            known[payload] = arguments = _arguments_of(packed, knows_grad=self._knows_grad)
        group = self._call_groups.get(group_cell) or self._call_group(group_cell)
        if (key := (caller_cell, region, arguments.op, arguments.dtype)) not in self._callers:
            self._callers[key] = caller_of(*self.caller(caller_cell), self.text(region), *key[2:])
        return Call(arguments, group, self._callers[key])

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
        group = self._call_groups.get(group_cell) or self._call_group(group_cell)
        return {
            "process": self._rank,
            "op": text(packed.op),
            "backend": text(packed.backend),
            "group_id": group.group_id,
            "group": group.group,
            "group_size": group.group_size,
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

    def _read_shared(self, cell: int, kind: type[_T]) -> tuple[_T, tuple[int, ...]]:
        if (cell, kind) not in self._shared:
            self._shared[cell, kind] = self._read(cell, kind)
        return self._shared[cell, kind]  # type: ignore[no-any-return]

    def _call_group(self, cell: int) -> CallGroup:
        packed, _ = self._read(cell, _PackedGroup)
        group_id, world = text(packed.id), text(packed.world)
        runs = None if packed.runs is None else _ranges(packed.runs)
        self.groups.append(Group(group_id, packed.generation, runs, world))
        self._call_groups[cell] = CallGroup(
            packed.rank, group_id, text(packed.label), packed.size, world, packed.seq_aligned
        )
        return self._call_groups[cell]

    def _read(self, cell: int, kind: type[_T]) -> tuple[_T, tuple[int, ...]]:
        payload, uses = self._payload(cell)
        return _unpacked(payload, kind), uses

    def _payload(self, cell: int) -> tuple[bytes, tuple[int, ...]]:
        """The packed value of a definition, and the cells of the three that it may use."""
        cells, visited, events = self._cells, self._visited, self._events
        fields, kind, found = _HEAD, _DEFINITION, []
        while cell < len(visited) and not visited[cell]:
            values = fields.unpack_from(cells, cell * layout.CELL_BYTES)
            # A definition newer than the header took this cell while a live record was copied.
            if values[0] & _KIND_MASK != kind or values[0] >> _NUMBER_SHIFT > events:
                break
            if kind == _DEFINITION:
                length, uses = values[2], values[3:6]
            found.append(values[-1])
            visited[cell], cell, fields, kind = True, values[1], _CONTINUATION, _CONTINUES
            if cell == layout.NO_CELL:
                return b"".join(found)[:length], uses
        raise DamagedError


def _unpacked(payload: bytes, kind: type[_T]) -> _T:
    try:
        return _DECODERS[kind].decode(payload)  # type: ignore[no-any-return]
    except (msgspec.DecodeError, RecursionError) as error:
        raise DamagedError from error


def _arguments_of(packed: _PackedCall, *, knows_grad: bool) -> Arguments:
    return Arguments(
        op=_name(packed.op),
        variant=_name(packed.variant),
        backend=_name(packed.backend),
        device=_name(packed.device),
        async_op=packed.async_op,
        bytes=packed.size_bytes,
        origin=layout.ORIGINS[packed.origin],
        dtype=_name(packed.dtype),
        reduce_op=_name(packed.reduce_op),
        peer=packed.peer,
        tag=packed.tag,
        root=packed.root,
        input_shapes=packed.input_shapes,
        output_shapes=packed.output_shapes,
        input_splits=packed.input_splits,
        output_splits=packed.output_splits,
        stream=packed.stream,
        exception_type=_name(packed.exception_type),
        exception_site=_name(packed.exception_site),
        exception_function=_name(packed.exception_function),
        tracks_grad=packed.tracks_grad if knows_grad else None,
    )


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
