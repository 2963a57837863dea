"""What recording adds to a real step of two Gloo ranks, under FSDP2 and under Trainer.

Each rank has one core, which our threads and the keeper must share with it. The cost has two parts,
and the benchmark fails if their sum is above 0.25%:

- In a stretch of recorded steps, the share of the core that the heartbeat, the sampler and the
  keeper take. The run is old enough by then for them to have the pace of a long one.
- After that, steps are recorded or not in turn, and the median difference is taken. What the
  sampler does more in a recorded step is in both parts.

The difference is also given in the CPU time of the main thread, which other programs disturb less.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import commlens
from commlens.readers.records.file import open_record
from paired import Difference, Rounds, typical_us
from targets import require

RANKS, LIMIT, WARM_UP = 2, 0.0025, 100
SHORT_RUN_S = 120  # as in csrc/record/pace.h


class Turns:
    """On at first. Then off, on, on, off, so that a drift of the machine's speed cancels."""

    def __init__(
        self, options: argparse.Namespace, background_s: Callable[[], dict[str, float]]
    ) -> None:
        self._paired_from = WARM_UP + options.stretch
        self.steps = self._paired_from + 2 * options.pairs
        self.wall: dict[bool, Rounds] = {False: [], True: []}
        self.cpu: dict[bool, Rounds] = {False: [], True: []}
        self._background_s = background_s
        self._readings: list[tuple[float, dict[str, float]]] = []  # at both ends of the stretch
        self._done, self._began_ns, self._began_cpu_ns = 0, 0, 0

    def step_ended(self) -> None:
        self._done += 1
        if self._done > self._paired_from:
            self.wall[commlens.is_enabled()].append([time.perf_counter_ns() - self._began_ns])
            self.cpu[commlens.is_enabled()].append([time.thread_time_ns() - self._began_cpu_ns])
        elif self._done in (WARM_UP, self._paired_from):
            self._readings.append((time.monotonic(), self._background_s()))
        turn = self._done - self._paired_from
        recorded = turn < 0 or turn % 4 in (1, 2) or self._done == self.steps
        commlens.enable() if recorded else commlens.disable()
        self._began_ns, self._began_cpu_ns = time.perf_counter_ns(), time.thread_time_ns()

    def shares(self) -> dict[str, float]:
        """Of a core, in the stretch."""
        (from_s, before), (to_s, after) = self._readings
        return {name: (after[name] - before[name]) / (to_s - from_s) for name in after}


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


def train(rank: int, directory: str, options: argparse.Namespace, results: SimpleQueue) -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=RANKS)
    time.sleep(SHORT_RUN_S)
    met = {}
    for job in (fsdp2, trainer):
        job(turns := Turns(options, lambda: background_cpu_s(directory, rank)), directory)
        shares, step_us = turns.shares(), typical_us(turns.wall[False])
        wall, cpu = (
            Difference.between(each[True], each[False]) for each in (turns.wall, turns.cpu)
        )
        total = wall.median_us / step_us + sum(shares.values())
        met[f"{job.__name__} within {LIMIT:.2%}"] = total <= LIMIT
        if rank == 0:
            cores = ", ".join(f"{name} {share:.3%}" for name, share in shares.items())
            print(
                f"{job.__name__}, {step_us / 1e3:.1f} ms a step: {total:+.2%} in all\n"
                f"  in the step: {wall.median_us / step_us:+.2%} +-{wall.error_us / step_us:.2%}, "
                f"or {cpu.median_us:+.0f} us +-{cpu.error_us:.0f} of the main thread's CPU time\n"
                f"  of a core: {cores}",
                flush=True,
            )
    dist.destroy_process_group()
    if rank == 0:
        results.put(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=4000, help="of steps; an even number")
    parser.add_argument("--stretch", type=int, default=1000, help="of recorded steps before those")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(COMMLENS_DIR=directory, GLOO_SOCKET_IFNAME="lo")
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        torch.multiprocessing.spawn(train, (directory, options, results), RANKS)
    require(results.get())


if __name__ == "__main__":
    main()
