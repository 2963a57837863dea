"""A test that records a small job, and fails if it hangs, desyncs or communicates more than it did.

pytest examples/test_training.py
"""

import subprocess
import sys
from pathlib import Path

import commlens


def test_training_communicates_as_it_should(tmp_path: Path) -> None:
    record = [sys.executable, "-m", "commlens", "run", "-o", tmp_path, "--on-hang=kill"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    job = subprocess.run([*record, "--stuck-after=30", "--", *torchrun, __file__])

    run = commlens.load(tmp_path)
    problems = [f"{each.message} {each.advice or ''}" for each in run.check().findings]
    assert not problems, "\n".join(problems)
    assert job.returncode == 0

    # DDP sets its buckets up in steps 0 and 1. From then on this model's gradients fit in one.
    ops = run.events.filter(rank=0, step=3)
    assert len(ops) == 1, f"step 3 has these ops: {ops.select('op', 'user_site').rows()}"


def train() -> None:
    """It stands for your own script, which needs no edit."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(4, 16)).square().mean().backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    train()
