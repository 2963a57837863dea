"""What recording adds to a real step of two Gloo ranks, under FSDP2 and under Trainer.

Within one job, steps are recorded or not in turn, with stacks and the sampler. Each rank has one
core, which our threads must share with it. Fails if the median cost is above 0.5%.

The heartbeat and the keeper go on in both kinds of step, so their share of a core is added on.
"""

import argparse
import os
import tempfile
import time
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import commlens
from commlens.readers.records.file import open_record
from paired import Difference, Rounds, typical_us
from targets import require

RANKS, LIMIT, WARM_UP = 2, 0.005, 200
EAGER_S = 120  # after which the sampler has the pace that it keeps in a long run


class Turns:
    """Off, on, on, off, and so on, so that a drift of the machine's speed cancels."""

    def __init__(self, pairs: int) -> None:
        self.steps = 2 * pairs + WARM_UP
        self.times: dict[bool, Rounds] = {False: [], True: []}
        self._done, self._began_ns = 0, 0

    def step_ended(self) -> None:
        self._done += 1
        if self._done > WARM_UP:
            self.times[commlens.is_enabled()].append([time.perf_counter_ns() - self._began_ns])
        recorded = self._done < WARM_UP or (self._done - WARM_UP) % 4 in (1, 2)
        commlens.enable() if recorded else commlens.disable()
        self._began_ns = time.perf_counter_ns()


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(128, nhead=4, dim_feedforward=512, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)

    def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.encoder(inputs).square().mean()}


def fsdp2(turns: Turns, _: str) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, batch, mesh = Model(), torch.randn(4, 32, 128), init_device_mesh("cpu", (RANKS,))
    for module in (*model.encoder.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for _ in range(turns.steps):
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        optimizer.step()
        turns.step_ended()


def trainer(turns: Turns, directory: str) -> None:
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    class Timer(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            turns.step_ended()

    arguments = TrainingArguments(
        directory,
        max_steps=turns.steps,
        per_device_train_batch_size=4,
        learning_rate=1e-6,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        use_cpu=True,
    )
    samples = [{"inputs": torch.randn(32, 128)}] * (4 * RANKS * turns.steps)
    job = Trainer(Model(), arguments, train_dataset=samples, callbacks=[Timer()])
    job.remove_callback(PrinterCallback)
    job.train()


def background_cpu_s(directory: str, rank: int) -> dict[str, float]:
    """Of this rank's own threads and process, so far."""
    [record] = Path(directory).glob(f"rank-{rank}.*")
    tasks = [
        *Path("/proc/self/task").iterdir(),
        Path(f"/proc/{open_record(record).header.keeper_pid}"),
    ]
    names = {"commlens-sample": "sampler", "commlens": "heartbeat", "commlens-keeper": "keeper"}
    return {
        names[name]: int((task / "schedstat").read_text().split()[0]) / 1e9
        for task in tasks
        if (name := (task / "comm").read_text().strip()) in names
    }


def train(rank: int, directory: str, pairs: int, results: SimpleQueue) -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=RANKS)
    time.sleep(EAGER_S)
    met = {}
    for job in (fsdp2, trainer):
        began_s, before_s = time.monotonic(), background_cpu_s(directory, rank)
        job(turns := Turns(pairs), directory)
        shares = {
            name: (cpu_s - before_s[name]) / (time.monotonic() - began_s)
            for name, cpu_s in background_cpu_s(directory, rank).items()
        }
        step_us = typical_us(turns.times[False])
        paired = Difference.between(turns.times[True], turns.times[False])
        added, error = paired.median_us / step_us, paired.error_us / step_us
        total = added + shares["heartbeat"] + shares["keeper"]
        met[f"{job.__name__} within {LIMIT:.1%}"] = total < LIMIT
        if rank == 0:
            cores = ", ".join(f"{name} {share:.2%}" for name, share in shares.items())
            print(
                f"{job.__name__}, {step_us / 1e3:.1f} ms a step: {added:+.2%} +-{error:.2%} for "
                f"recording, {total:+.2%} in all; of a core: {cores}",
                flush=True,
            )
    dist.destroy_process_group()
    if rank == 0:
        results.put(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=4000, help="of steps; an even number")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(COMMLENS_DIR=directory, GLOO_SOCKET_IFNAME="lo")
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        torch.multiprocessing.spawn(train, (directory, options.pairs, results), RANKS)
    require(results.get())


if __name__ == "__main__":
    main()
