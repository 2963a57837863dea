"""Records the calls that make and destroy groups, in which a job can hang as it can in an op."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d

from commlens.capture import rendezvous
from commlens.capture.groups import GroupWatcher
from commlens.errors import warn

Arguments = Mapping[str, Any]


class _Call(NamedTuple):
    """As csrc/record/definitions.h has it."""

    op: str
    address: bytes | None
    size: int
    members: Sequence[int] | None = None
    place: int = 0


def watch(extension: Any, groups: GroupWatcher) -> None:
    def init(arguments: Arguments) -> _Call | None:
        if dist.is_initialized() or not (world := rendezvous.expected_world(arguments)):
            return None
        rank, size, place = world
        groups.expect_world(rank, size, place)
        return _Call("init_process_group", os.fsencode(place.address or "") or None, size)

    def new_group(arguments: Arguments) -> _Call | None:
        # torch names a group by how many there were before it, unless only its members make it.
        counted = not arguments.get("use_local_synchronization") and not groups.late_import
        place = (groups.worlds << 32) + c10d._world.group_count if counted else 0
        return _of_members("new_group", arguments.get("ranks"), place)

    def destroy(arguments: Arguments) -> _Call | None:
        group: Any = arguments.get("group") or dist.group.WORLD
        members = c10d._world.pg_group_ranks.get(group)
        return _of_members("destroy_process_group", list(members)) if members else None

    _record_calls(extension, "init_process_group", init)
    _record_calls(extension, "_new_group_with_tag", new_group)
    _record_calls(extension, "destroy_process_group", destroy)


def _of_members(op: str, ranks: Any, place: int = 0) -> _Call | None:
    if not dist.is_initialized() or dist.get_backend() == "fake":
        return None
    if ranks is not None and not hasattr(ranks, "__len__"):  # reading it would use it up
        return None
    size = dist.get_world_size()
    members = None if ranks is None or len(ranks) == size else sorted(map(int, ranks))
    return _Call(op, None, size, members, place)


def _record_calls(extension: Any, name: str, describe: Callable[[Arguments], _Call | None]) -> None:
    function = getattr(c10d, name)
    parameters = list(inspect.signature(function).parameters)

    def begin(arguments: Arguments) -> Callable[[bytes | None], None]:
        try:
            if call := describe(arguments):
                return extension.begin_set_up(*call)  # type: ignore[no-any-return]
        except Exception as error:  # torch will say what is wrong with the arguments
            warn(f"a call of {name} is missing from the record: {error}")
        return lambda error: None

    @functools.wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        end = begin(dict(zip(parameters, args, strict=False)) | kwargs)
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            end(f"{type(error).__name__}: {error}".encode(errors="replace"))
            raise
        end(None)
        return result

    for module in (c10d, dist, device_mesh):
        if getattr(module, name, None) is function:
            setattr(module, name, recorded)
