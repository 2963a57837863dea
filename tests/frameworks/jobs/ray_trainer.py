"""Ray Train on a cluster that is already running. Its training function knows nothing of us."""

import sys
import time

import ray
import torch
from ray import train
from ray.train.torch import TorchTrainer, prepare_model


def crop():
    time.sleep(0.06 if train.get_context().get_world_rank() else 0.02)


def training():
    model = prepare_model(torch.nn.Linear(16, 16))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(20):
        crop()
        model(torch.ones(2, 16)).sum().backward()
        optimizer.step()
    train.report({"done": 1})


address, directory, results = sys.argv[1:]
ray.init(
    address,
    runtime_env={
        "worker_process_setup_hook": "commlens.enable",
        "env_vars": {"COMMLENS_DIR": directory},
    },
)
TorchTrainer(
    training,
    scaling_config=train.ScalingConfig(num_workers=2),
    run_config=train.RunConfig(storage_path=results),
).fit()
