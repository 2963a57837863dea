"""Mistakes that hang real jobs or spoil their values, and what `check` must say of each."""

import datetime
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import commlens
from commlens.views.diagnosis import check_text
from support.cli import source_of
from support.hung_jobs import FOR_EVER_S, STUCK_S, started
from support.ranks import free_ports, wait_until


def experts(skipping):
    def job(rank):
        layers = nn.ModuleList(nn.Linear(6, 6, bias=False) for _ in range(3))
        for layer in layers:
            layer.weight.register_post_accumulate_grad_hook(lambda own: dist.all_reduce(own.grad))
        for step in range(8):
            used = layers[1:] if step == 5 and rank in skipping else layers
            sum(layer(torch.ones(6)).sum() for layer in used).backward()
            dist.all_reduce(torch.ones(2))  # the norm

    return job


def gradients_by_hand(rank):
    for step in range(6):
        for size in (30, 20, 10):
            if (step, size) != (4, 20) or rank == 0:
                dist.all_reduce(torch.ones(size))  # a gradient


def epochs(batches_of, then=lambda: dist.all_reduce(torch.ones(1))):
    def job(rank):
        layers = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        model = DistributedDataParallel(layers, bucket_cap_mb=0.01)
        optimizer = torch.optim.SGD(model.parameters())
        for epoch in range(2):
            for _ in range(batches_of(rank, epoch)):
                model(torch.ones(64)).sum().backward()  # a batch
                optimizer.step()
            then()

    return job


def generate(tokens):
    for _ in range(tokens):
        dist.all_gather([torch.ones(3)] * 3, torch.ones(3))  # a token


def generation(rank):
    for prompt, tokens in enumerate([5, 3, 7, 4]):
        generate(tokens - (prompt == 3 and rank == 1))
        dist.all_reduce(torch.ones(1))


def checkpoint_on_rank_0(rank):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    for step in range(6):
        model(torch.ones(2, 8)).sum().backward()
        if (rank, step) == (0, 3):
            dcp.save(model.state_dict(), checkpoint_id=f"{os.environ['COMMLENS_DIR']}/.saved")


def own_groups_only(rank):
    pair = dist.new_group([rank // 2 * 2, rank // 2 * 2 + 1])  # its own
    dist.all_reduce(torch.ones(1), group=pair)


def groups_in_another_order(rank):
    for members in [[0, 1], [1, 2]][:: -1 if rank == 1 else 1]:
        dist.new_group(members)  # in turn
    dist.barrier()


def group_on_rank_0(rank):
    if rank == 0:
        dist.new_group([0, 1])  # alone
    dist.all_reduce(torch.ones(1))


def late_for_a_group(rank):
    time.sleep(FOR_EVER_S * (rank == 2))
    dist.new_group()  # of all


def stuck_in_teardown(rank):
    time.sleep(FOR_EVER_S * (rank == 1))
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.destroy_process_group()  # for good


def two_threads(rank):
    saver = threading.Timer(0.3 * (rank != 2), dist.all_gather_object, ([None] * 3, rank))
    saver.start()
    time.sleep(0.3 * (rank == 2))
    dist.barrier()  # meanwhile


def average(value):
    dist.all_reduce(torch.tensor(value))


def one_more_metric(rank):
    for step in range(8):
        average(1.0)
        if step == 5 and rank != 1:
            average(2.0)  # one more
        dist.barrier()


def one_more_in_a_step(rank):
    optimizer = torch.optim.SGD(nn.Linear(8, 8).parameters())
    for step in range(8):
        for _ in range(2 + (step == 5 and rank != 1)):
            average(1.0)  # once more
        optimizer.step()
    dist.barrier()


def one_more_after_a_batch(rank):
    model = DistributedDataParallel(nn.Linear(8, 8))
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(8, 8))):
        model(batch).sum().backward()
        average(1.0)
        if step == 5 and rank != 1:
            average(2.0)  # at the end


def lone_evaluation(rank):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        for _ in range(4):
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
        if rank == 1:
            with torch.no_grad():
                model(torch.ones(4, 8))  # evaluates
        dist.barrier()


def metrics_from_other_lines(rank):
    for _ in range(3):
        if rank == 1:
            average(2.0)
            average(1.0)  # crossed
        else:
            average(1.0)
            average(2.0)


def metrics_in_another_order(rank):
    metrics = [
        lambda: average(1.0),  # one
        lambda: average(2.0),
    ]
    for step in range(5):
        for metric in metrics[:: -1 if (rank, step) == (1, 3) else 1]:
            metric()
        dist.barrier()


def sends_crossed(rank):
    if rank == 0:
        for shape in ((2, 6), (6, 2)):
            dist.send(torch.ones(shape), 1)  # in this order
    else:
        for shape in ((6, 2), (2, 6)):
            dist.recv(torch.ones(shape), 0)


def polling(rank):
    time.sleep(FOR_EVER_S * (rank == 2))
    work = dist.all_reduce(torch.ones(1), async_op=True)  # polled
    while not work.is_completed():
        time.sleep(0.01)


def killed_one_after_another(rank):
    time.sleep(0.3)
    dist.barrier()
    time.sleep([FOR_EVER_S, 0.05, 0.15][rank])
    os.kill(os.getpid(), signal.SIGKILL if rank == 1 else signal.SIGTERM)


def device():
    return "cpu" if dist.get_backend() == "gloo" else "cuda"


def read_batch(rank, step):
    if (rank, step) == (1, 5):
        raise ValueError("a secret")  # raises
    return torch.ones(8, device=device())


def train_step(model, optimizer, batch):
    model(batch).sum().backward()  # trains
    optimizer.step()


def failing(clean_up):
    def job(rank):
        model = DistributedDataParallel(nn.Linear(8, 8, device=device()))
        optimizer = torch.optim.SGD(model.parameters())
        try:
            for step in range(8):
                train_step(model, optimizer, read_batch(rank, step))
        except ValueError:
            clean_up()

    return job


def save():
    dist.barrier()  # saves


def deciding_alone(is_due, first_step=lambda rank: 0, batches=range):
    def job(rank):
        model = DistributedDataParallel(nn.Linear(8, 8, device=device()))
        optimizer = torch.optim.SGD(model.parameters())
        for step, _ in enumerate(batches(16 - first_step(rank))):
            train_step(model, optimizer, torch.ones(8, device=device()))
            if is_due(rank, step):
                save()
        save()

    return job


def from_a_loader(count):
    return torch.utils.data.DataLoader(range(count))


def late_clock(rank, step):
    return step in (3, 7, 11 + rank // 2)


def inside_a_handler(rank):
    try:
        raise FileNotFoundError
    except FileNotFoundError:
        deciding_alone(lambda *_: False, lambda rank: 4 * (rank == 2))(rank)


def joining(rank=lambda rank: rank, size=lambda rank: 3, port=lambda rank: 0):
    def job(own):
        time.sleep(FOR_EVER_S * (rank(own) is None))
        address = f"tcp://127.0.0.1:{os.environ['PORTS'].split()[port(own)]}"
        timeout = datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", address, timeout, size(own), rank(own))  # joins
        dist.barrier()

    return job


class Hang(NamedTuple):
    job: Callable[[int], None]
    kind: str
    field: str | None
    ranks: tuple[int, ...]
    line: str | None  # a comment on a line that the text must name
    said: str = ""
    size: int = 3

    @property
    def joins(self):
        return self.line == "joins"


ALL = 0, 1, 2
HANGS = {
    "unused expert": Hang(experts({1}), "mismatch", "count", (1,), "the norm", "iteration 5"),
    "unused on most": Hang(experts({1, 2}), "mismatch", "count", (1, 2), "the norm", "Unused para"),
    "unused by hand": Hang(gradients_by_hand, "mismatch", "count", (1, 2), "a gradient", "of 80 B"),
    "skipped batch": Hang(
        epochs(lambda rank, _: 10 - (rank == 1)),
        "mismatch",
        "count",
        (1,),
        "a batch",
        "9 times, and ranks 0, 2 ran it 10",
    ),
    "longer loader": Hang(
        epochs(lambda rank, epoch: 6 + epoch * (rank == 2), dist.barrier),
        "mismatch",
        "count",
        (2,),
        "a batch",
        "unequal length",
    ),
    "longer from the start": Hang(
        epochs(lambda rank, _: 6 + (rank == 2)), "mismatch", "count", (), "a batch"
    ),
    "one more on most": Hang(one_more_metric, "mismatch", "op", (0, 2), "one more", "called from"),
    "one more in a step": Hang(one_more_in_a_step, "mismatch", "count", (0, 2), "once more"),
    "one more at the end": Hang(one_more_after_a_batch, "mismatch", "count", (0, 2), "at the end"),
    "lone forward": Hang(lone_evaluation, "mismatch", "op", (1,), "evaluates", "model's .module"),
    "generation": Hang(generation, "mismatch", "count", (), "a token", "Generation of unequal"),
    "checkpoint on rank 0": Hang(
        checkpoint_on_rank_0, "deadlock", None, (0,), None, "`if rank == 0`", 4
    ),
    "own groups only": Hang(own_groups_only, "mismatch", "members", (*ALL, 3), "its own", size=4),
    "groups in another order": Hang(groups_in_another_order, "mismatch", "members", ALL, "in turn"),
    "group on rank 0": Hang(group_on_rank_0, "mismatch", "count", ALL, "alone"),
    "late for a group": Hang(late_for_a_group, "missing", None, (2,), "of all"),
    "stuck in teardown": Hang(
        stuck_in_teardown, "missing", None, (1,), "for good", "destroy_process"
    ),
    "world too large": Hang(
        joining(size=lambda _: 4), "missing", None, (3,), "joins", "world of 4 at 127."
    ),
    "never joins": Hang(joining(rank=[0, None, 2].__getitem__), "missing", None, (1,), "joins"),
    "another size": Hang(
        joining(size=lambda rank: 3 + (rank == 1)), "mismatch", "world_size", (1,), "joins"
    ),
    "another port": Hang(
        joining(port=lambda rank: rank == 2), "mismatch", "address", (2,), "joins"
    ),
    "one rank twice": Hang(
        joining(rank=[0, 1, 1].__getitem__), "mismatch", "rank", (1,), "joins", "none rank 2"
    ),
    "two threads": Hang(two_threads, "mismatch", "thread", ALL, "meanwhile"),
    "other lines": Hang(metrics_from_other_lines, "mismatch", "order", (), None, "called from"),
    "another order": Hang(metrics_in_another_order, "mismatch", "order", (1,), "one"),
    "sends crossed": Hang(sends_crossed, "mismatch", "shape", (0, 1), "in this order", size=2),
    "polling": Hang(polling, "missing", None, (2,), "polled"),
    "error, then a barrier": Hang(
        failing(dist.barrier),
        "mismatch",
        "count",
        (1,),
        "raises",
        "a ValueError, raised in read_batch",
    ),
    "error, then no op": Hang(
        failing(lambda: time.sleep(FOR_EVER_S)), "missing", None, (1,), "raises", "handling a Value"
    ),
    "saves by its own clock": Hang(
        deciding_alone(late_clock),
        "mismatch",
        "count",
        (),
        "saves",
        "Ranks 0-1 were in save(), and ranks 2-3 in train_step().",
        4,
    ),
    "own clock, and a loader": Hang(
        deciding_alone(late_clock, batches=from_a_loader),
        "mismatch",
        "count",
        (),
        "saves",
        "did not ask for another batch",
        4,
    ),
    "resumed at different steps": Hang(
        deciding_alone(lambda *_: False, lambda rank: 6 * (rank < 2)),
        "mismatch",
        "count",
        (),
        "trains",
        "resumed at different steps",
        4,
    ),
    "shorter loader": Hang(
        deciding_alone(lambda *_: False, lambda rank: rank == 2, from_a_loader),
        "mismatch",
        "count",
        (2,),
        "trains",
        "had just asked a DataLoader",
    ),
    "all inside a handler": Hang(inside_a_handler, "mismatch", "count", (2,), "trains", "12 times"),
    "two killed": Hang(killed_one_after_another, "dead", None, (1,), None),
}


def checks_of(hang, directory, backend=None):
    """What `check` says once the job has settled, and again after it was killed.

    With a `backend`, that joins the ranks.
    """

    def to_the_end(rank):
        if backend:
            backend.join(rank, hang.size, directory)
            dist.barrier()
            Path(directory, f".joined-{rank}").touch()
        hang.job(rank)
        if backend:
            backend.synchronize()
        os._exit(0)

    ports = " ".join(map(str, free_ports(2)))
    with started(
        directory, to_the_end, hang.size, join=not (hang.joins or backend), PORTS=ports
    ) as job:
        wait_until(lambda: not backend or len(list(Path(directory).glob(".joined-*"))) == hang.size)

        def settled():
            if not job.findings():
                return None
            before = commlens.load(directory).check(STUCK_S)
            time.sleep(2 * STUCK_S)
            after = commlens.load(directory).check(STUCK_S)
            return (before.events, before.states) == (after.events, after.states) and after

        live = wait_until(settled)
    return live, commlens.load(directory).check()


def verdict_of(check):
    return [(each.kind, each.field, each.ranks) for each in check.findings]


def assert_is_right(hang, check):
    text = check_text(check)
    assert verdict_of(check) == [hang[1:4]], text
    lines = [source_of(f"{__file__}:{n}") for n in re.findall(r"hangs.py:(\d+)", text)]
    assert hang.line is None or any(line.endswith(f"# {hang.line}") for line in lines), text
    assert hang.said in text, text
    return text
