"""Declares each process group to the hook as torch makes it.

Only Python knows every group's members: some backends keep none, and some keep wrong ones.
"""

import functools
import gc
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commlens.backends import backend_of
from commlens.capture import device_timing, identity, rendezvous, settings, task_limit
from commlens.capture.build import KEEPER_FILE
from commlens.errors import warn

_DEFAULT = "default_pg"  # as init_process_group describes its group
Arguments = Mapping[str, Any]


def watch(extension: Any) -> "GroupWatcher":
    watcher = GroupWatcher(extension)
    watcher.declare_existing()
    _call_after("_update_default_pg", watcher.default_changed)
    _call_after("_new_process_group_helper", watcher.group_made)
    if hasattr(c10d, "_register_pg_in_world"):  # splitting and shrinking, from torch 2.13
        _call_after("_register_pg_in_world", watcher.group_registered)
    return watcher


def _call_after(name: str, callback: Callable[[Arguments, Any], None]) -> None:
    function = getattr(c10d, name)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        try:
            callback(signature.bind(*args, **kwargs).arguments, result)
        except Exception as error:  # the group works without us
            warn(f"a group's members may be missing from the record: {error}")
        return result

    setattr(c10d, name, wrapper)


class GroupWatcher:
    """Tells the hook the members and the name of each process group that the job makes."""

    def __init__(self, extension: Any) -> None:
        self._extension = extension
        self.late_import = dist.is_initialized() or c10d._default_pg_init_method is not None
        self.worlds = 0

    def declare_existing(self) -> None:
        self._configure()
        if not dist.is_initialized():
            return
        self._declare_world(c10d._get_default_group())
        for group, ranks in c10d._world.pg_group_ranks.items():
            if isinstance(group, dist.ProcessGroup):
                prior_ops = _count_ops(group)
                # Only a count that takes in sends and recvs can show that nothing ran.
                unused = prior_ops == 0 and backend_of(dist.get_backend(group)).counts_p2p
                self._declare(group, ranks, prior_ops or 0, seq_aligned=unused)

    def expect_world(self, rank: int, size: int, place: rendezvous.Rendezvous) -> None:
        """So that the record can be made before the ranks have met."""
        self._configure()
        self._send_world(rank, size, place, joined=False)

    def default_changed(self, arguments: Arguments, _: object) -> None:
        if isinstance(group := arguments["pg"], dist.ProcessGroup):
            self._configure()  # many workers set their variables just before they join
            self._declare_world(group)
            self._declare(group, range(group.size()))

    def group_made(self, arguments: Arguments, result: tuple[Any, Any]) -> None:
        group = result[0]
        if ranks := arguments["global_ranks_in_group"]:
            self._declare(group, ranks)
        elif arguments.get("group_desc") != _DEFAULT and isinstance(group, dist.ProcessGroup):
            # A group without ranks is a world, which RL frameworks make by hand to send weights.
            place = rendezvous.of_store(arguments["store"])
            if not self.worlds:
                self.expect_world(group.rank(), group.size(), place)
            self._extension.declare_joined_world(group.group_name, os.fsencode(place.name))
            self._declare(group, None)  # in case the record has no room for another world

    def group_registered(self, arguments: Arguments, _: object) -> None:
        if ranks := arguments.get("rank_mapping"):
            self._declare(arguments["pg"], ranks)

    def _configure(self) -> None:
        extension, has_room = self._extension, _has_room_for_threads(os.getpid())
        directory = os.fsencode(settings.record_directory() if has_room else "")
        keeper = os.fsencode(os.path.join(os.path.dirname(extension.__file__), KEEPER_FILE))
        samples = has_room and settings.sampler()
        extension.configure(directory, settings.buffer_bytes(), keeper, settings.mirror(), samples)
        extension.set_profiler_rows(settings.profiler_rows())
        if has_room:
            device_timing.configure(extension)
        gc.callbacks[:] = [each for each in gc.callbacks if each is not extension.on_collection]
        if samples:
            gc.callbacks.append(extension.on_collection)

    def _declare_world(self, group: dist.ProcessGroup) -> None:
        self.worlds += 1
        place = rendezvous.of_store(c10d._world.pg_map.get(group, (None, None))[1])
        self._send_world(group.rank(), group.size(), place, joined=True)

    def _send_world(
        self, rank: int, size: int, place: rendezvous.Rendezvous, *, joined: bool
    ) -> None:
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        self._extension.declare_world(
            rank,
            size,
            os.fsencode(place.name),
            int(restart) if restart.isdecimal() else 0,
            self.late_import,
            os.fsencode(place.address or ""),
            os.fsencode(settings.job_id()),
            settings.run_ids(),
            os.fsencode(identity.scheduler_job()),
            os.fsencode(identity.process_name()),
            identity.ray_job() is not None,
            joined,
        )

    def _declare(
        self,
        group: object,
        ranks: Iterable[int] | None,
        prior_ops: int = 0,
        *,
        seq_aligned: bool = True,
    ) -> None:
        # A rank outside a new group gets a placeholder, which has no name.
        if name := c10d._world.pg_names.get(group):  # type: ignore[call-overload]
            members = None if ranks is None else [int(rank) for rank in ranks]
            self._extension.declare_group(name, members, prior_ops, seq_aligned)


@functools.cache
def _has_room_for_threads(pid: int) -> bool:
    """Decided once for each process, so that its record doesn't change its kind."""
    if shortage := task_limit.shortage():
        warn(f"the record is in memory, with no stack samples or GPU times, since {shortage}")
    return not shortage


def _count_ops(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # MPI doesn't count
        return None
