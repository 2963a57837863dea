import os

import torch.distributed as dist
from layers import layers, train
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group(os.environ.get("BACKEND", "nccl"))
results = train(DistributedDataParallel(layers(), bucket_cap_mb=0.015), seed=dist.get_rank())
