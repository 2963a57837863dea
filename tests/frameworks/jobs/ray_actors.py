"""Reinforcement learning on plain Ray actors. It prints its own times for each turn."""

import json
import sys
import time

import ray
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


class Member:
    def join(self, rank, port, weights_rank):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        self.model = torch.nn.Linear(32, 32)
        if weights_rank is not None:
            store = dist.TCPStore("127.0.0.1", 29703, 3, weights_rank == 0)
            self.weights, _ = c10d._new_process_group_helper(
                3, weights_rank, [], "gloo", store, "weights", timeout=dist.default_pg_timeout
            )
            c10d._world.pg_group_ranks[self.weights] = {0: 0, 1: 1, 2: 2}

    def share_weights(self):
        for parameter in self.model.parameters():
            time.sleep(0.03)
            dist.broadcast(parameter.data, 0, self.weights)


@ray.remote(num_cpus=0)
class Learner(Member):
    def learn(self):
        if not hasattr(self, "optimizer"):
            self.model = torch.nn.parallel.DistributedDataParallel(self.model)
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        time.sleep(0.12)
        self.model(torch.ones(2, 32)).sum().backward()
        self.optimizer.step()


@ray.remote(num_cpus=0)
class Sampler(Member):
    def sample(self):
        for _ in range(20):
            time.sleep(0.01)
            dist.all_reduce(torch.ones(32))


def timed(calls):
    began_s = time.monotonic()
    ray.get(list(calls))
    return time.monotonic() - began_s


ray.init(
    "local",
    num_cpus=1,
    include_dashboard=False,
    object_store_memory=100 << 20,
    _node_ip_address="127.0.0.1",
)
learners, samplers = [Learner.remote(), Learner.remote()], [Sampler.remote(), Sampler.remote()]
places = (0, 29701, 0), (1, 29701, None), (0, 29702, 1), (1, 29702, 2)
timed(each.join.remote(*place) for each, place in zip(learners + samplers, places, strict=True))
timed(each.learn.remote() for each in learners)
for iteration in range(8):
    forgets = "--hang" in sys.argv and iteration == 2
    times_s = {
        "Sampler": timed(each.sample.remote() for each in samplers),
        "Learner": timed(each.learn.remote() for each in learners),
        "weights": timed(
            each.share_weights.remote() for each in (learners[0], *samplers[: 2 - forgets])
        ),
    }
    print("times", json.dumps(times_s), flush=True)
ray.kill(samplers[0])  # the others end with the driver
