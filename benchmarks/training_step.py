"""What recording adds to a real training step of two ranks on Gloo, with DDP and with FSDP2.

Steps are recorded or not in turn, within one job. Noise hides a cost this small, so it is also
derived from the cost of one op with cold caches. Fails if the measured cost is
surely above 0.3%, or the derived one is above it.
"""

import argparse
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

import commlens
from paired import Difference, Rounds, typical_us

RANKS, LIMIT = 2, 0.003


def wrapped(kind: str) -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, nhead=4, dim_feedforward=1024, batch_first=True)
    model = nn.TransformerEncoder(layer, num_layers=4)
    if kind == "DDP":
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def cold_op_us(group: dist.ProcessGroup, evict: torch.Tensor, pairs: int) -> Difference:
    """Within a step an op finds the caches cold, and costs more than it does in a tight loop."""
    tensor, times = torch.zeros(1), {False: [], True: []}
    for index in range(2 * pairs):
        recorded = index % 4 in (0, 3)
        commlens.enable() if recorded else commlens.disable()
        evict += 1
        began_ns = time.perf_counter_ns()
        dist.all_reduce(tensor, group=group)
        times[recorded].append([time.perf_counter_ns() - began_ns])
    return Difference.between(times[True], times[False])


def train(rank: int, directory: str, pairs: int) -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=RANKS)
    alone, _ = dist.new_subgroups(1)
    per_op = cold_op_us(alone, torch.zeros(2**22), 1000)
    met = True
    for kind in ("DDP", "FSDP2"):
        model, batch = wrapped(kind), torch.randn(2, 32, 256)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        times: dict[bool, Rounds] = {False: [], True: []}
        for index in range(-4, 2 * pairs):
            recorded = index % 4 in (0, 3)
            commlens.enable() if recorded else commlens.disable()
            began_ns = time.perf_counter_ns()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            commlens.step()
            times[recorded] += [[time.perf_counter_ns() - began_ns]] * (index >= 0)
        events = commlens.events()
        ops = sum(event.step == events[-1].step for event in events)
        step_us, added = typical_us(times[False]), Difference.between(times[True], times[False])
        derived = ops * per_op.median_us / step_us
        met &= (added.median_us - added.error_us) / step_us < LIMIT and derived < LIMIT
        if rank == 0:
            print(
                f"{kind}, {step_us / 1e3:.0f} ms and {ops} ops a step: measured "
                f"{added.median_us / step_us:+.2%} +-{added.error_us / step_us:.2%}, derived "
                f"{derived:+.2%} from {per_op.median_us:.1f} +-{per_op.error_us:.1f} us an op"
            )
    dist.destroy_process_group()
    if rank == 0 and not met:
        sys.exit("a target is missed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=400, help="of steps; an even number")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(COMMLENS_DIR=directory, GLOO_SOCKET_IFNAME="lo")
        torch.multiprocessing.spawn(train, (directory, options.pairs), RANKS)


if __name__ == "__main__":
    main()
