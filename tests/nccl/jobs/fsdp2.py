import os

import torch.distributed as dist
from layers import layers, train
from torch.distributed.fsdp import fully_shard

dist.init_process_group(os.environ.get("BACKEND", "nccl"))
model = layers()
for part in (*model[1:], model):
    fully_shard(part)
results = train(model, seed=dist.get_rank())
