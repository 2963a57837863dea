"""A job of three worlds on real Gloo ranks, which a test drives as Ray's driver would.

Two trainers have one world, and two rollout ranks another. The first trainer and both rollout
ranks have a third, made by hand, for the weights.
"""

import contextlib
import datetime
import os
import sys
import tempfile
import time
from multiprocessing.connection import Client, Listener

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from support.ranks import join_world, start_job

TRAINERS, ROLLOUTS, SYNCERS = (0, 1), (2, 3), (0, 2, 3)


def hand_made_world(name, store, rank, size):
    """As OpenRLHF and SGLang make theirs."""
    timeout, backend = datetime.timedelta(seconds=100), c10d.Backend("gloo")
    group, _ = c10d._new_process_group_helper(
        size, rank, [], backend, store, group_name=name, timeout=timeout
    )
    c10d._world.pg_group_ranks[group] = {each: each for each in range(size)}
    return group


class Worker:
    def __init__(self, index, folder):
        role = "trainer" if index in TRAINERS else "rollout"
        sys.modules["__main__"].__spec__, sys.argv = None, [role]
        join_world(index % 2, 2, f"{folder}/{role}", timeout_s=100)
        if role == "trainer":
            self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        if index in SYNCERS:
            store = dist.FileStore(f"{folder}/weights", 3)
            self.weights = hand_made_world("weight_sync", store, SYNCERS.index(index), 3)

    def generate(self, tokens):
        for _ in range(tokens):
            time.sleep(0.01)
            dist.all_reduce(torch.ones(64))

    def train(self, extra_s=0):
        for _ in range(2):
            self.load(0.05 + extra_s * dist.get_rank())
            self.model(torch.ones(2, 8)).sum().backward()
            self.optimizer.step()

    def load(self, seconds):
        time.sleep(seconds)

    def sync(self):
        for _ in range(4):
            time.sleep(0.01)
            dist.broadcast(torch.ones(8), 0, self.weights)

    def barrier(self):
        dist.barrier()

    def reduce_weights(self):
        dist.all_reduce(torch.ones(8), group=self.weights)


class Driver:
    def __init__(self, connections, processes):
        self._connections, self.processes = connections, processes

    def send(self, indices, method, *arguments):
        for index in indices:
            self._connections[index].send((method, arguments))

    def call(self, indices, method, *arguments):
        """Returns how long it took."""
        began_s = time.monotonic()
        self.send(indices, method, *arguments)
        for index in indices:
            assert self._connections[index].poll(100), f"process {index} did not answer"
            self._connections[index].recv()
        return time.monotonic() - began_s

    def iterate(self, tokens=5, extra_s=0):
        return (
            self.call(ROLLOUTS, "generate", tokens),
            self.call(TRAINERS, "train", extra_s),
            self.call(SYNCERS, "sync"),
        )

    def finish(self):
        self.send(range(4), None)
        for process in self.processes:
            process.join(60)


@contextlib.contextmanager
def driven(directory):
    def serve(index):
        worker = Worker(index, folder)
        with Client(f"{folder}/driver") as connection:
            connection.send(index)
            while (task := connection.recv())[0]:
                getattr(worker, task[0])(*task[1])
                connection.send(None)
        os._exit(0)

    with (
        tempfile.TemporaryDirectory() as folder,
        Listener(f"{folder}/driver", backlog=4) as listener,
        start_job(serve, 4, {"COMMLENS_DIR": directory}, join=False) as (processes, _),
    ):
        try:
            connections = [listener.accept() for _ in processes]
            yield Driver({each.recv(): each for each in connections}, processes)
        finally:
            for process in processes:
                process.kill()
