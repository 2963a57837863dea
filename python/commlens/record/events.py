"""Events as Python objects."""

from dataclasses import dataclass

from commlens.record import layout
from commlens.record.decoding import Record
from commlens.record.launches import FLAG_COLUMNS, TEXT_COLUMNS, unpack
from commlens.record.optimizer_steps import rounds_of, steps_at

Shapes = list[list[int]]


@dataclass(frozen=True, slots=True)
class Event:
    """One op on one rank. docs/reference/events.md says what each field means."""

    rank: int
    op: str
    backend: str
    group_id: str | None
    group: str | None
    group_size: int | None
    seq: int | None
    peer: int | None
    tag: int | None
    root: int | None
    reduce_op: str | None
    dtype: str | None
    input_shapes: Shapes | None
    output_shapes: Shapes | None
    input_splits: list[int] | None
    output_splits: list[int] | None
    bytes: int
    launch_ns: int
    start_ns: int | None
    end_ns: int | None
    timing: str
    async_op: bool
    blocked_start_ns: int | None
    blocked_end_ns: int | None
    status: str
    error: str | None
    site: str | None
    step: int | None
    region: str | None
    number: int
    seq_aligned: bool
    variant: str
    device: str
    origin: str
    algorithm: str | None
    protocol: str | None
    channels: int | None
    future_taken: bool
    user_site: str | None = None
    stack: list[str] | None = None
    purpose: str | None = None
    module: str | None = None
    thread: str | None = None
    stream: int | None = None
    ready_ns: int | None = None
    hidden_ns: int | None = None
    host: str | None = None
    unix_ns: int | None = None
    dispatching: bool = False
    waited: bool | None = None
    exception_type: str | None = None
    exception_site: str | None = None
    tracks_grad: bool | None = None
    world: str | None = None


def events_of(record: Record) -> list[Event]:
    """Events of the same call share their lists of shapes, and their stack."""
    stacks = {key: list(stack.texts) for key, stack in record.stacks.items()}
    launches = unpack([record.piece])
    del launches.columns["process"], launches.columns["forward"]
    if not record.header.steps:
        launch_ns = launches.columns["launch_ns"].values
        launches.columns["step"] = steps_at(rounds_of(record.ranges), launch_ns)
    columns = []
    for column in launches.columns.values():
        values = column.values.astype(object)
        values[~column.valid] = None
        columns.append(values.tolist())

    events, calls = [], [call.fields() for call in record.calls]
    for row in zip(*columns, strict=True):
        fields = dict(zip(launches.columns, row, strict=True))
        fields |= calls[fields.pop("call")]
        fields["stack"] = stacks.get(fields.pop("stack_id"))
        fields["host"] = record.header.host
        fields["unix_ns"] = fields["launch_ns"] + record.header.unix_offset_ns
        if (source := fields.pop("source")) is not None:
            fields["peer"] = source
        for name in TEXT_COLUMNS:
            if fields[name] is not None:
                fields[name] = launches.texts[fields[name]]
        fields |= {name: fields[name] == 1 for name in FLAG_COLUMNS if fields[name] is not None}
        fields["status"] = layout.STATUSES[fields["status"]]
        fields["timing"] = layout.TIMINGS[fields["timing"]]
        del fields["where"], fields["abandoned"], fields["exception_function"]
        events.append(Event(**fields))
    return events
