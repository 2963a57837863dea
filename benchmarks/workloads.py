"""How near `replay` comes to a job's step time, and `report` to the bandwidth that `bench` found.

Fails unless both are within 10%, the second from 4 MiB up.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import commlens
from targets import require_in_median_run

JOBS, STEPS, WIDTH = ("ddp", "fsdp", "pipeline", "all_to_all"), 30, 512
COMMLENS = [sys.executable, "-m", "commlens"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def train(job: str) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    dist.init_process_group("gloo")
    rank, batch = dist.get_rank(), torch.ones(256, WIDTH)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(6)))
    if job == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2)
    elif job == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    elif job == "pipeline":
        stage = PipelineStage(model, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    for step in range(STEPS):
        time.sleep(0.02)  # a data loader
        if job == "pipeline":
            schedule.step(target=batch) if rank else schedule.step(batch)
        else:
            model(batch).sum().backward()
        if job == "all_to_all":
            counts = torch.randint(2000, (2, 2), generator=torch.Generator().manual_seed(step))
            splits = counts[:, rank].tolist(), counts[rank].tolist()
            dist.all_to_all_single(*(torch.ones(sum(each), WIDTH) for each in splits), *splits)
        commlens.step()
    del model  # DDP that outlives its Gloo group can deadlock in torch
    dist.destroy_process_group()


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def run() -> dict[str, bool]:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    met = {}
    for job in JOBS:
        with tempfile.TemporaryDirectory() as directory:
            output_of(
                *COMMLENS, "run", "-o", directory, *TORCHRUN, "--nproc-per-node=2", __file__, job
            )
            found = json.loads(output_of(*COMMLENS, "replay", directory, "--keep-gaps", "--json"))
        error = found["iteration_s"] / found["recorded_iteration_s"] - 1
        met[f"the replay of {job} within 10%"] = abs(error) <= 0.1
        print(f"replay of {job}: {found['recorded_iteration_s'] * 1e3:.1f} ms, {error:+.1%}")

    with tempfile.TemporaryDirectory() as directory:
        options = [
            "--nproc=2",
            "-b",
            "4M",
            "--repeats=40",
            "--no-flops",
            "-o",
            f"{directory}/bench",
        ]
        output_of(*COMMLENS, "run", "-o", directory, *COMMLENS, "bench", *options)
        report = commlens.load(directory).report(baseline=f"{directory}/bench")
    for row in sorted(report.ops, key=lambda row: (row.op, row.bytes)):
        if row.baseline_share:
            error = row.baseline_share - 1
            if row.bytes > 2**22:  # below that the Python call, which only bench times, shows
                met[f"{row.op} of {row.bytes // 2**20} MiB within 10%"] = abs(error) <= 0.1
            print(f"report on bench, {row.op} of {row.bytes // 2**20} MiB: {error:+.1%}")
    return met


if __name__ == "__main__":
    train(sys.argv[1]) if len(sys.argv) > 1 else require_in_median_run(run)
