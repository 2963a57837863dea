"""The Trainer or Lightning job with commlens's callback, until that has named the straggler."""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from workload import MICROBATCHES, SLOW_RANK, Model, Samples

LOGGING_STEPS, MOST_STEPS = 4, 1000
STRAGGLER = "commlens/job/straggler_rank"
samples = Samples(2 * MICROBATCHES * MOST_STEPS)
stragglers = []


def has_enough(step):
    """All ranks stop together."""
    is_watched = "COMMLENS_RUN_ID" in os.environ
    enough = torch.tensor(step >= 3 * LOGGING_STEPS and (SLOW_RANK in stragglers or not is_watched))
    dist.broadcast(enough, 0)
    return bool(enough)


def with_trainer():
    import transformers

    from commlens.integrations import TrainerCallback

    class Stop(transformers.TrainerCallback):
        def on_log(self, arguments, state, control, logs, **_):
            stragglers.append(logs.get(STRAGGLER))
            control.should_training_stop = has_enough(state.global_step)

    arguments = transformers.TrainingArguments(
        "logs",
        max_steps=MOST_STEPS,
        gradient_accumulation_steps=MICROBATCHES,
        per_device_train_batch_size=1,
        logging_steps=LOGGING_STEPS,
        save_steps=6,
        report_to="tensorboard",
        ddp_backend="gloo",
        use_cpu=True,
    )
    callbacks = [Stop(), TrainerCallback()]
    trainer = transformers.Trainer(Model(), arguments, train_dataset=samples, callbacks=callbacks)
    trainer.train()
    assert "lightning" not in sys.modules
    trainer.accelerator.end_training()


def with_lightning():
    import lightning

    from commlens.integrations import LightningCallback

    class Logger(lightning.pytorch.loggers.TensorBoardLogger):
        def log_metrics(self, metrics, step):
            stragglers.append(metrics.get(STRAGGLER))
            super().log_metrics(metrics, step)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, outputs, batch, index):
            if (index + 1) % (MICROBATCHES * LOGGING_STEPS) == 0:
                self.trainer.should_stop = has_enough(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        accumulate_grad_batches=MICROBATCHES,
        log_every_n_steps=LOGGING_STEPS,
        logger=Logger("logs"),
        callbacks=[LightningCallback()],
    )
    trainer.fit(Module(), DataLoader(samples))


{"trainer": with_trainer, "lightning": with_lightning}[sys.argv[1]]()
