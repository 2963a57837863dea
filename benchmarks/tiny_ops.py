"""The smallest ops on Gloo, all within one process, so that a recorder's cost shows."""

import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
OPS = ("all_reduce", "async_all_reduce", "send_recv")


def at_depth(frames: int, action: Callable[[], _T]) -> _T:
    """Calls it from a stack of that many frames, or from here if there are more already."""

    def descend(left: int) -> _T:
        return descend(left - 1) if left > 1 else action()

    return descend(frames - len(list(traceback.walk_stack(sys._getframe()))))


def tiny_op(name: str) -> Callable[[], object]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tensor = torch.zeros(1)
    if name == "all_reduce":
        return lambda: dist.all_reduce(tensor)
    if name == "async_all_reduce":
        return lambda: dist.all_reduce(tensor, async_op=True).wait()

    store = dist.HashStore()

    def member(rank: int) -> dist.ProcessGroup:
        group = dist.ProcessGroup(store, rank, 2)
        backend = dist.ProcessGroupGloo(store, rank, 2)
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
        return group

    sender, receiver = ThreadPoolExecutor(2).map(member, range(2))
    received = torch.zeros(1)

    def exchange() -> None:
        works = receiver.recv([received], 0, 0), sender.send([tensor], 1, 0)
        for work in works:
            work.wait()

    return exchange
