"""A job on Gloo in which rank 2 never comes to an op, so that the others time out.

torchrun --standalone --nproc-per-node 3 examples/timeout.py
"""

import datetime
import time

import torch.distributed as dist

dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds=3))
if dist.get_rank() == 2:
    time.sleep(600)
dist.barrier(group)
