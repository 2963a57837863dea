import lightning
import torch
from torch.utils.data import DataLoader
from workload import MICROBATCHES, MISTAKE, Model, Samples, training_samples


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        if MISTAKE == "log" and (self.global_rank, self.global_step) == (0, 3):
            self.log("extra", 1.0, sync_dist=True)  # log
        return self.model(**batch)

    def on_train_batch_start(self, batch, index):
        return -1 if MISTAKE == "uneven" and (self.global_rank, index) == (1, 8) else None

    def on_train_batch_end(self, outputs, batch, index):
        if MISTAKE == "save" and (self.global_rank, index) == (0, 7):
            self.trainer.save_checkpoint("saved.ckpt")  # save

    def validation_step(self, batch):
        self.log("validation_loss", self.model(**batch)["loss"], sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=1,
    accumulate_grad_batches=MICROBATCHES,
    val_check_interval=6 * MICROBATCHES,
    logger=False,
)
loaders = DataLoader(training_samples()), DataLoader(Samples(12, training=False))
trainer.fit(Module(), *loaders)  # uneven
