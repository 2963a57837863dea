"""Makes events of the ops in one trace."""

import contextlib
import re
import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from commlens.backends import backend_of, default_backend, known_backend
from commlens.errors import InputError
from commlens.readers import common
from commlens.readers.common import UNKNOWN_SPLITS, EventBuilder, Shapes
from commlens.readers.traces.file import HOST_ROWS, Span, Trace
from commlens.readers.traces.kernels import function_of
from commlens.readers.traces.ops import Rows, gather_rows
from commlens.record import layout
from commlens.record.fields import MAX_RANKS, Int64, Size
from commlens.tables.groups import WORLD, label_of
from commlens.tables.ops import elements

_KERNEL = re.compile(r"_(RING|TREE|NVLS_TREE|NVLS|COLLNET_[A-Z]+|PAT)_(LL128|LL|SIMPLE)")
_GPU_BACKEND = default_backend(on_gpu=True).name
_LISTS = ("input_shapes", "output_shapes", "input_splits", "output_splits")
_TIMES = ("launch_ns", "ready_ns", *layout.MOMENTS)

Period = tuple[int, bool]
"""Within which ops are counted: a step and True, or without steps a profiler cycle and False."""


class TraceEvent(EventBuilder, kw_only=True):
    """An event, with what is still needed of its trace when the ranks are compared."""

    is_direct: bool = False  # it is a kernel that something other than c10d launched
    is_undescribed: bool = False  # its kernel lacks the metadata that newer traces have
    period: Period | None = None


class _Schema(NamedTuple):
    """Where a dispatcher op has its arguments."""

    inputs: int = 0
    outputs: int = 0
    root: int | None = None
    peer: int | None = None
    tag: int | None = None


_SCHEMAS = {
    "all_gather": _Schema(1, 0),
    "reduce_scatter": _Schema(1, 0),
    "all_to_all": _Schema(1, 0),
    "gather": _Schema(1, 0, root=3),
    "scatter": _Schema(1, 0, root=3),
    "broadcast": _Schema(root=2),
    "reduce": _Schema(root=3),
    "send": _Schema(peer=2, tag=3),
    "recv": _Schema(peer=2, tag=3),
}


class _Metadata(msgspec.Struct):
    dtype: str = ""
    given: Int64 | None = msgspec.field(default=None, name="In msg nelems")
    taken: Int64 | None = msgspec.field(default=None, name="Out msg nelems")
    input_splits: str | list[Int64] | None = msgspec.field(default=None, name="In split size")
    output_splits: str | list[Int64] | None = msgspec.field(default=None, name="Out split size")
    name: str | int | None = msgspec.field(default=None, name="Process Group Name")
    description: str | None = msgspec.field(default=None, name="Process Group Description")
    size: Size | None = msgspec.field(default=None, name="Group size")
    ranks: str | list[Size] | None = msgspec.field(default=None, name="Process Group Ranks")
    source: Int64 | None = msgspec.field(default=None, name="Src Rank")
    destination: Int64 | None = msgspec.field(default=None, name="Dst Rank")
    seq: Int64 | None = msgspec.field(default=None, name="Seq")


@dataclass(frozen=True)
class Group:
    """A process group, as far as one trace describes it."""

    id: str
    label: str
    size: int | None
    members: tuple[int, ...] | range | None


class TraceEvents:
    """The events of one trace: from commlens's own row if an op has one, or else torch's."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        job = trace.document.job
        self.groups = {
            info.pg_name: _group(
                info.pg_name, info.pg_desc, info.pg_size, info.ranks, job.world_size
            )
            for info in job.pg_config
        }
        self._sole_group = self._find_sole_group()
        ops, self.early_kernels = gather_rows(trace)
        try:
            own = {
                op: self._from_our_row(op.ours) for op in ops if op.ours and "op" in op.ours.args
            }
            self._place_in_time(own)
            self.builders = [
                self._with_kernels(own.get(op) or self._from_stock(op), op) for op in ops
            ]
        except msgspec.DecodeError as error:
            raise InputError(f"a row's arguments are bad ({error})") from error
        self.rows = ops  # of each event
        self.own_rank = next((event.rank for event in own.values()), None)

    def _find_sole_group(self) -> Group | None:
        """Gloo's and old NCCL's rows name no group. It is known if there is hardly a choice."""
        world_size = self._trace.document.job.world_size
        groups = [group for group in self.groups.values() if group.size != 1]
        if len(groups) == 1:
            return groups[0]
        if world_size and (groups or world_size == 2) and all(g.size == world_size for g in groups):
            return self.groups.setdefault(WORLD, Group(WORLD, WORLD, world_size, range(world_size)))
        return None

    def _from_our_row(self, span: Span) -> TraceEvent:
        """The profiler has no null, and takes lists and what comes late only as text."""
        fields = {name: value for name, value in span.args.items() if value != ""}
        for name in _LISTS:
            if isinstance(fields.get(name), str):
                fields[name] = msgspec.json.decode(fields[name])
        event = msgspec.convert(fields | {"step": None}, TraceEvent, strict=False)
        if event.status not in layout.STATUSES or event.timing not in layout.TIMINGS:
            raise InputError(f"a row has the status {event.status!r} and timing {event.timing!r}")
        # The row doesn't say whether its future was taken.
        event.future_taken = bool(
            event.async_op and event.blocked_start_ns is None and not event.is_message
        )
        return event

    def _place_in_time(self, own: dict[Rows, TraceEvent]) -> None:
        """Our rows' own times are exact, but on another clock than the trace's."""
        gaps_ns = [
            self._trace.ns(op.ours.start_us) - event.launch_ns
            for op, event in own.items()
            if op.ours
        ]
        offset_ns = statistics.median_low(gaps_ns or [0])
        for event in own.values():
            for name in _TIMES:
                if (time_ns := getattr(event, name)) is not None:
                    setattr(event, name, min(max(time_ns + offset_ns, 0), 2**62))

    def _from_stock(self, op: Rows) -> TraceEvent:
        on_host = [span for span in op.backend if span.name.startswith(HOST_ROWS)]
        # Old traces have no row of the backend's own for an op on a GPU.
        own_rows = on_host or op.backend
        backend = backend_of(own_rows[0].name.partition(":")[0]).name if own_rows else _GPU_BACKEND
        direct = op.kind if op.is_direct else None
        backend = direct.backend if direct else backend
        if op.ours:  # without shapes it has no arguments
            backend = op.ours.name.removeprefix("commlens::").partition(":")[0]
        event = TraceEvent(
            op=op.op or "",
            backend=backend,
            variant=function_of(op.first.name).rpartition(":")[2],
            launch_ns=self._trace.ns(op.first.start_us),
            device="cuda" if direct else _device_of(backend),
        )
        described = op.described
        metadata = (
            msgspec.convert(described[0].args, _Metadata, strict=False) if described else None
        )
        group = self._group_of(metadata, op.ours) if metadata or not direct else None
        if group:
            event.group_id, event.group, event.group_size = group.id, group.label, group.size
        _add_shapes(event, op)
        _add_scalars(event, op.dispatcher, group)
        if direct:
            _add_library_shapes(
                event, self._trace.library_ops.get(str(op.first.args.get("External id")))
            )
        if metadata:
            _add_metadata(event, metadata)
        if event.group_size is None:
            event.group_size = _size_from_shapes(event)
        event.measure()

        if ends := on_host or ([op.ours] if op.ours and event.device == "cpu" else []):
            event.start_ns = event.launch_ns
            event.end_ns = max(self._trace.ns(max(span.end_us for span in ends)), event.launch_ns)
            event.timing = "observed" if event.is_message else "future"
            if event.async_op is False:
                event.blocked_start_ns, event.blocked_end_ns = event.start_ns, event.end_ns
            event.future_taken = event.async_op is not False
        return event

    def _group_of(self, metadata: _Metadata | None, ours: Span | None) -> Group | None:
        if metadata is None:
            label = ours.name.partition(" [")[2].removesuffix("]") if ours else ""
            named = [group for group in self.groups.values() if group.label == label]
            return named[0] if len(named) == 1 else self._sole_group
        world_size = self._trace.document.job.world_size
        name = str(metadata.name)
        if metadata.name is None:
            if self._sole_group and self._sole_group.size == metadata.size:
                return self._sole_group
            name = WORLD if metadata.size == world_size else f"ranks {metadata.ranks}"
        if name not in self.groups or self.groups[name].members is None:
            group = _group(name, metadata.description, metadata.size, metadata.ranks, world_size)
            if metadata.name is None and group.members is None:
                return None
            self.groups[name] = group
        return self.groups[name]

    def _with_kernels(self, event: TraceEvent, op: Rows) -> TraceEvent:
        event.is_direct, event.is_undescribed = op.is_direct, bool(op.kernels and not op.described)
        if op.kernels and event.status != "failed":
            event.start_ns = self._trace.ns(min(kernel.start_us for kernel in op.kernels))
            event.end_ns = self._trace.ns(max(kernel.end_us for kernel in op.kernels))
            event.launch_ns = min(event.launch_ns, event.start_ns)
            event.timing, event.status = "kernel", "ok"
            if event.origin == "trace" and isinstance(
                ordinal := op.kernels[0].args.get("device"), int
            ):
                event.device = f"cuda:{ordinal}"
            if event.stream is None:
                event.stream = stream_of(op.kernels[0])
            if found := _KERNEL.search(op.kernels[0].name):
                event.algorithm, event.protocol = found[1].lower(), found[2].lower()
        return event


def _device_of(name: str) -> str | None:
    backend = known_backend(name)
    return None if backend is None else "cuda" if backend.on_gpu else "cpu"


def stream_of(kernel: Span) -> int | None:
    stream = kernel.args.get("stream")
    return stream if isinstance(stream, int) and 0 <= stream < 2**62 else None


def _group(
    name: str, description: str | None, size: int | None, ranks: Any, world_size: int | None
) -> Group:
    listed, whole = common.numbers_in(ranks)
    members: tuple[int, ...] | range | None = None
    if whole and listed and len(listed) == (size or len(listed)) and max(listed) < MAX_RANKS:
        members, size = tuple(listed), len(listed)
    elif size and size == world_size:
        members = range(size)
    elif size and len(listed) > 2 and listed[1] > listed[0]:
        # A cut list keeps its first ranks, and in newer traces its last.
        stride = listed[1] - listed[0]
        run = range(listed[0], listed[0] + stride * size, stride)
        if list(run[: len(listed) - 1]) == listed[:-1] and listed[-1] in (
            run[-1],
            *run[len(listed) - 1 :][:1],
        ):
            members = run
    return Group(name, label_of(name, description), size, members)


def _shapes(value: Any, kind: Any) -> Shapes | None:
    """Reads one argument's shapes. A list of tensors has none in old traces, or if it is long."""
    with contextlib.suppress(msgspec.ValidationError):
        if kind == "TensorList":
            return msgspec.convert(value, Shapes) or None
        if common.dtype_of([kind]):
            return [msgspec.convert(value, list[Int64])]
    return None


def _arguments(span: Span | None) -> list[tuple[Any, Any]]:
    dims, kinds = (span.args.get(name) if span else None for name in ("Input Dims", "Input type"))
    return (
        list(zip(dims, kinds, strict=False))
        if isinstance(dims, list) and isinstance(kinds, list)
        else []
    )


def _add_shapes(event: TraceEvent, op: Rows) -> None:
    schema, arguments = _SCHEMAS.get(event.op, _Schema()), _arguments(op.dispatcher)
    if len(arguments) > schema.inputs:
        event.input_shapes = _shapes(*arguments[schema.inputs])
        event.output_shapes = _shapes(*arguments[schema.outputs])
    inner = _arguments(next(iter(op.backend), None))
    if event.input_shapes is None and inner:
        event.input_shapes = [shape for each in inner for shape in _shapes(*each) or ()] or None
        if schema.inputs == schema.outputs:
            event.output_shapes = event.input_shapes
    event.dtype = common.dtype_of(kind for _, kind in inner or arguments)
    if event.op == "all_to_all" and len(event.input_shapes or ()) <= 1:
        event.input_splits = event.output_splits = UNKNOWN_SPLITS


def _add_library_shapes(event: TraceEvent, op: Span | None) -> None:
    """Only an all-reduce's size follows from its first tensor, whatever the library."""
    tensors = [each for each in _arguments(op) if common.dtype_of([each[1]])]
    if tensors and event.op == "all_reduce":
        event.input_shapes = event.output_shapes = _shapes(*tensors[0])
        event.dtype = common.dtype_of([tensors[0][1]])


def _add_scalars(event: TraceEvent, span: Span | None, group: Group | None) -> None:
    values = span.args.get("Concrete Inputs") if span else None
    if span is None or not isinstance(values, list):
        return
    values = [str(value) for value in values]

    def number(index: int | None) -> int | None:
        found = re.fullmatch(r"\d{1,10}", values[index]) if index and index < len(values) else None
        return int(found[0]) if found else None

    def global_rank(index: int | None) -> int | None:
        position, members = number(index), group.members if group else None
        return (
            members[position]
            if members and position is not None and position < len(members)
            else None
        )

    schema = _Schema(tag=2) if "any_source" in span.name else _SCHEMAS.get(event.op, _Schema())
    event.root, event.peer, event.tag = (
        global_rank(schema.root),
        global_rank(schema.peer),
        number(schema.tag),
    )
    event.async_op = {"True": True, "False": False}.get("".join(values[-2:-1]))
    if "alltoall_base" in span.name and len(values) > 4 and values[3].startswith("["):
        event.output_splits, event.input_splits = _splits(values[3]), _splits(values[4])


def _splits(listed: str | list[int] | None) -> list[int] | None:
    numbers, whole = common.numbers_in(listed)
    return (numbers or None) if whole else UNKNOWN_SPLITS


def _add_metadata(event: TraceEvent, metadata: _Metadata) -> None:
    event.dtype = common.dtype_of([metadata.dtype]) or event.dtype
    event.group_size = event.group_size or metadata.size
    if event.input_shapes is None and metadata.given is not None:
        event.input_shapes = [[metadata.given]]
    if event.output_shapes is None and metadata.taken is not None:
        event.output_shapes = [[metadata.taken]]
    if event.op == "all_to_all" and event.input_splits is UNKNOWN_SPLITS:
        event.input_splits, event.output_splits = (
            _splits(metadata.input_splits),
            _splits(metadata.output_splits),
        )
    if event.is_message and event.peer is None:
        event.peer = metadata.destination if event.op == "send" else metadata.source
    if not event.is_message:
        event.seq = metadata.seq


def _size_from_shapes(event: TraceEvent) -> int | None:
    sizes = elements(event.input_shapes), elements(event.output_shapes)
    part, whole = sizes if event.op == "all_gather" else sizes[::-1]
    even = event.op in ("all_gather", "reduce_scatter") and "base" in (event.variant or "")
    return whole // part if even and part and whole and 0 < whole // part <= MAX_RANKS else None
