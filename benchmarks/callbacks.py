"""What `commlens.metrics()` takes, and what `TrainerCallback` adds to a Trainer's step.

One Trainer logs to TensorBoard throughout. The callback is in it for one of each two blocks of
steps, in a shuffled order, so that whatever disturbs the machine disturbs both. The model sleeps
where a real one waits for its GPU, since a CPU's own jitter would hide the difference. All CPU time
that the callback adds, with TensorBoard's writer thread, counts as if the step had waited for it.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers

import commlens
from commlens.integrations import TrainerCallback
from paired import Difference, timed
from targets import require

MOST_METRICS_US, MOST_STEP_SHARE = 100, 0.005
LOGGING_STEPS = 10  # a fiftieth of Trainer's default, and so fifty times its cost
WARM_UP_BLOCKS = 2
COMPUTE_S = 0.05  # a short step for a job on several GPUs


class Model(torch.nn.Linear):
    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        time.sleep(COMPUTE_S)
        return {"loss": torch.nn.functional.mse_loss(super().forward(inputs), labels)}


class Switch(transformers.TrainerCallback):
    """Puts the callback in or takes it out after each log, and times the blocks in between."""

    def __init__(self, trainer: transformers.Trainer, order: list[bool]) -> None:
        self._trainer, self._order, self._began_ns = trainer, order, 0
        self.blocks_ns: list[int] = []
        self.metrics_ns: list[int] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        block, step = divmod(state.global_step, LOGGING_STEPS)
        if step != 0:
            return
        handler = self._trainer.callback_handler
        if block == 0:
            self._all = list(handler.callbacks)
        else:
            self.blocks_ns.append(time.process_time_ns() - self._began_ns)
            self.metrics_ns += timed(commlens.metrics, 1)  # with the caches as a step leaves them
        is_in = self._order[block]
        handler.callbacks = [c for c in self._all if is_in or not isinstance(c, TrainerCallback)]
        self._began_ns = time.process_time_ns()


def train(order: list[bool], directory: str) -> Switch:
    arguments = transformers.TrainingArguments(
        directory,
        max_steps=len(order) * LOGGING_STEPS + 1,
        logging_steps=LOGGING_STEPS,
        save_strategy="no",
        report_to="tensorboard",
        disable_tqdm=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        use_cpu=True,
    )
    sample = {"inputs": torch.ones(64), "labels": torch.zeros(64)}
    samples = [sample] * arguments.train_batch_size * arguments.max_steps
    trainer = transformers.Trainer(Model(64, 64), arguments, train_dataset=samples)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(TrainerCallback())
    trainer.add_callback(switch := Switch(trainer, [*order, False]))
    trainer.train()
    logs = [each for each in trainer.state.log_history if "loss" in each]
    assert ["commlens/step_s" in each for each in logs] == order
    return switch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=150, help="of blocks; each takes a second")
    pairs, shuffler = parser.parse_args().pairs, random.Random(0)
    order = [each for _ in range(pairs) for each in shuffler.sample([False, True], 2)]
    torch.set_num_threads(1)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as directory:
        switch = train([True] * WARM_UP_BLOCKS + order, directory)
    blocks = list(zip(order, switch.blocks_ns[WARM_UP_BLOCKS:], strict=True))
    without, with_it = (
        [[ns // LOGGING_STEPS] for is_in, ns in blocks if is_in == arm] for arm in (False, True)
    )
    step_us = COMPUTE_S * 1e6 + statistics.median(ns for [ns] in without) / 1e3
    added = Difference.between(with_it, without)
    cold_us = statistics.median(switch.metrics_ns) / 1e3
    warm_us = statistics.median(timed(commlens.metrics, 10_000)) / 1e3
    print(f"metrics(): {cold_us:.1f} us after a step, and {warm_us:.1f} us in a loop")
    print(
        f"A step of {step_us / 1e3:.1f} ms, logged every {LOGGING_STEPS}: the callback adds "
        f"{added.median_us:.0f} us, or {added.median_us / step_us:+.2%} "
        f"(± {added.error_us / step_us:.2%})"
    )
    require(
        {
            f"metrics() under {MOST_METRICS_US} us": cold_us < MOST_METRICS_US,
            f"a step within {MOST_STEP_SHARE:.1%}": added.median_us < MOST_STEP_SHARE * step_us,
        }
    )


if __name__ == "__main__":
    main()
