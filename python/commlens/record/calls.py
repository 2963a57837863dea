"""What all events of a call have in common, in three parts that many calls share.

A job with a new shape in every op has as many calls as events, and a large job has the same calls
on every rank. So each part is decoded once, and only becomes a row of a table once.
"""

import functools
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict

from commlens.record.callers import caller_fields
from commlens.record.stacks import Stack


class Arguments(msgspec.Struct, frozen=True, eq=False, weakref=True, omit_defaults=True):
    """The op and what it was given. It is compared by identity, since equal ones are shared."""

    op: str
    variant: str
    backend: str
    device: str
    async_op: bool
    bytes: int
    origin: str
    dtype: str | None = None
    reduce_op: str | None = None
    peer: int | None = None
    tag: int | None = None
    root: int | None = None
    input_shapes: list[list[int]] | None = None
    output_shapes: list[list[int]] | None = None
    input_splits: list[int] | None = None
    output_splits: list[int] | None = None
    stream: int | None = None
    exception_type: str | None = None
    exception_site: str | None = None
    exception_function: str | None = None
    tracks_grad: bool | None = None

    __hash__ = object.__hash__


class CallGroup(msgspec.Struct, frozen=True, gc=False):
    """The process group that an op ran in, if it is known, and the rank that called it."""

    rank: int
    group_id: str | None = None
    group: str | None = None
    group_size: int | None = None
    world: str | None = None
    seq_aligned: bool = False


class Caller(msgspec.Struct, frozen=True, gc=False):
    """Where in the job's code an op came from."""

    site: str | None
    stack_id: int | None
    user_site: str | None
    purpose: str | None
    thread: str | None
    where: str | None
    module: str | None
    region: str | None


class Call(NamedTuple):
    """A line of the job that launches one op with one set of shapes, on one rank."""

    arguments: Arguments
    group: CallGroup
    caller: Caller

    def fields(self) -> dict[str, Any]:
        return {name: value for part in self for name, value in asdict(part).items()}


@functools.lru_cache(maxsize=1024)
def caller_of(
    site: str | None,
    stack: Stack | None,
    thread: str | None,
    module: str | None,
    region: str | None,
    op: str,
    dtype: str | None,
) -> Caller:
    fields: dict[str, Any] = caller_fields(site, stack, thread, op, dtype)
    return Caller(**fields, module=module, region=region)
