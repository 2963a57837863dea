"""Draws real Gloo jobs that end well if they are left alone, but look stuck on the way."""

import contextlib
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist

STUCK_AFTER_S = 6
PAUSE_S = 3  # longer than it takes to announce a sure finding
LONG_S = STUCK_AFTER_S + 2  # of what must not count as a lack of progress


def reduce(group=None, **options):
    return dist.all_reduce(torch.ones(4), group=group, **options)


def pause(rank, late, other):
    """A checkpoint or an evaluation on one rank."""
    time.sleep(PAUSE_S * (rank == late))


def odd_shape_and_pause(rank, late, other):
    dist.broadcast(torch.ones((2, 3) if rank == other else (3, 2)), other)
    pause(rank, late, other)


def pause_in_a_subgroup(rank, late, other):
    pair = dist.new_group([late, other])
    if rank in (late, other):
        pause(rank, late, other)
        reduce(pair)


def subgroup_trains_alone(rank, late, other):
    """As trainers do while an evaluator waits for their weights."""
    trainers = dist.new_group([each for each in range(dist.get_world_size()) if each != other])
    for _ in range(2 * LONG_S * (rank != other)):
        time.sleep(0.5)
        reduce(trainers)


def async_ops_in_opposite_orders(rank, late, other):
    groups = [dist.new_group(), dist.new_group()][:: -1 if rank == late else 1]
    first = reduce(groups[0], async_op=True)
    pause(rank, late, other)
    reduce(groups[1])
    first.wait()


def early_recv(rank, late, other):
    posted = dist.irecv(torch.ones(4), late) if rank == other else None
    pause(rank, late, other)
    reduce()
    if rank == late:
        dist.send(torch.ones(4), other)
    if posted:
        posted.wait()


def in_background(rank, late, delay_s, meanwhile):
    group = dist.new_group()

    def save():
        time.sleep(delay_s * (rank == late))
        reduce(group)

    with ThreadPoolExecutor(1, "saver") as pool:
        saving = pool.submit(save)
        meanwhile()
        saving.result()


def threads_wait_for_each_other(rank, late, other):
    """One rank's saver waits for a second rank, whose main thread waits for the first."""
    in_background(rank, late, PAUSE_S, lambda: (pause(rank, other, late), reduce()))


def long_save_beside_training(rank, late, other):
    in_background(rank, late, LONG_S, lambda: [(time.sleep(0.5), reduce()) for _ in range(8)])


def long_save_beside_local_work(rank, late, other):
    in_background(rank, late, LONG_S, lambda: time.sleep(LONG_S))


def pool_takes_tasks_in_opposite_orders(rank, late, other):
    groups = [dist.new_group(), dist.new_group()][:: -1 if rank == late else 1]
    with ThreadPoolExecutor(2, "pool") as pool:
        first = pool.submit(reduce, groups[0])
        pool.submit(lambda: (time.sleep(PAUSE_S), reduce(groups[1]))).result()
        first.result()


PHASES = (
    pause,
    odd_shape_and_pause,
    pause_in_a_subgroup,
    subgroup_trains_alone,
    async_ops_in_opposite_orders,
    early_recv,
    threads_wait_for_each_other,
    long_save_beside_training,
    long_save_beside_local_work,
    pool_takes_tasks_in_opposite_orders,
)


class Plan(NamedTuple):
    size: int
    phases: list[tuple[int, int, int]]  # an index into PHASES, and two ranks
    suspended_at_s: float | None  # for LONG_S
    lingerer: int | None  # a rank that goes on for LONG_S after the others have exited

    @property
    def has_odd_shape(self):
        return any(PHASES[phase] is odd_shape_and_pause for phase, *_ in self.phases)


def draw(seed):
    chance = random.Random(seed)
    size = chance.choice([2, 3])
    phases = [(chance.randrange(len(PHASES)), *chance.sample(range(size), 2)) for _ in range(2)]
    suspended_at_s = chance.uniform(0, 2 * PAUSE_S) if chance.random() < 1 / 3 else None
    lingerer = chance.randrange(size) if chance.random() < 0.1 else None
    return Plan(size, phases, suspended_at_s, lingerer)


def play(plan, rank):
    for _ in range(10):
        reduce()
    for phase, late, other in plan.phases:
        PHASES[phase](rank, late, other)
        reduce()
    dist.destroy_process_group()
    time.sleep(LONG_S * (rank == plan.lingerer))
    os._exit(0)


def send_to_all(pids, number=signal.SIGSTOP):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
