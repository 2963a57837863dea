"""The smallest ops on Gloo, all within one process, so that a recorder's cost shows."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

OPS = ("all_reduce", "async_all_reduce", "send_recv")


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
