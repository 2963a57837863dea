"""Turns a recorded call into one that can be made on a backend."""

from typing import Any

from commlens.backends import backend_of
from commlens.errors import InputError
from commlens.readers.common import ITEM_BYTES
from commlens.tables.ops import elements
from commlens.workloads.script import Call, Shapes

_IN_PLACE = ("all_reduce", "broadcast", "reduce", "send", "recv")
_OF_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def call_of(event: dict[str, Any], group: int, members: list[int], backend: str) -> Call:
    """Makes an event's call. Where its shapes are unknown, flat tensors move the same bytes."""
    op, size, traits = event["op"], len(members), backend_of(backend)
    dtype = event["dtype"] if event["dtype"] in ITEM_BYTES else "uint8"
    item_bytes, reduce_op = ITEM_BYTES[dtype], event["reduce_op"] or "sum"
    if backend != event["backend"]:
        dtype = _OF_SIZE[item_bytes] if dtype.startswith(traits.missing_dtypes) else dtype
    if reduce_op in ("premul_sum", "unknown") or (
        reduce_op == "avg" and backend != event["backend"]
    ):
        reduce_op = "sum"

    def shapes(side: str) -> Shapes:
        return tuple(map(tuple, event[f"{side}_shapes"] or ()))

    inputs, outputs = shapes("input"), shapes("output")
    whole = event["operation_bytes"] // item_bytes
    flat, part = ((whole,),), ((whole // size,),)
    splits: list[list[int] | None] = [None, None]
    listed = op in ("gather", "scatter")
    if any(extent < 0 for shape in inputs + outputs for extent in shape) or whole < 0:
        raise InputError(f"rank {event['rank']}'s {op} has a negative size")
    if op in _IN_PLACE:
        several = len(inputs) > 1 and (op != "all_reduce" or not traits.coalesces_all_reduce)
        inputs, outputs = flat if several or _count(inputs) != whole else inputs, ()
    elif op in ("all_gather", "reduce_scatter"):
        parts, wholes = (inputs, outputs) if op == "all_gather" else (outputs, inputs)
        listed = len(parts) == 1 and len(wholes) == size and _count(wholes) == whole
        if listed and len(set(wholes)) > 1 and not traits.uneven_parts:
            raise InputError(f"it has an uneven {op}, which {backend} can't run")
        if not listed and not (
            len(parts) == len(wholes) == 1 and _count(wholes) == size * _count(parts) == whole
        ):
            listed = len(parts) == 1 and size * _count(parts) == whole and not wholes
            parts, wholes = (parts, parts * size) if listed else (part, ((part[0][0] * size,),))
        inputs, outputs = (parts, wholes) if op == "all_gather" else (wholes, parts)
    elif op == "all_to_all":
        inputs, outputs, splits, listed = _all_to_all(event, inputs, outputs, members, backend)
    elif listed:
        own = inputs if op == "gather" else outputs
        own = own if len(own) == 1 and _count(own) * size == whole else part
        everyones = own * size * (event["rank"] == event["root"])
        inputs, outputs = (own, everyones) if op == "gather" else (everyones, own)
    else:
        inputs = outputs = ()
    other = event["peer"] if op in ("send", "recv") else event["root"]
    if other is None and op in ("broadcast", "reduce", "gather", "scatter"):
        # A trace may not say.
        return call_of(event | {"root": members[0]}, group, members, backend)
    return Call(
        op, group, dtype, item_bytes, inputs, outputs, listed, splits[0], splits[1], reduce_op,
        other, event["tag"] or 0, event["region"],
    )  # fmt: skip


def _count(shapes: Shapes) -> int:
    return elements(shapes) or 0


def _all_to_all(
    event: dict[str, Any], inputs: Shapes, outputs: Shapes, members: list[int], backend: str
) -> tuple[Shapes, Shapes, list[list[int] | None], bool]:
    splits = [event["input_splits"], event["output_splits"]]
    if [] in splits or not inputs or not outputs:
        raise InputError("it doesn't have the splits of an all_to_all, which torch cuts at 30")
    if members != sorted(members):
        raise InputError("it has an all_to_all on a group whose ranks are not in order")
    listed = len(inputs) > 1
    if listed and backend != event["backend"]:
        splits = [[_count((shape,)) for shape in side] for side in (inputs, outputs)]
        return ((_count(inputs),),), ((_count(outputs),),), splits, False
    return inputs, outputs, splits, listed
