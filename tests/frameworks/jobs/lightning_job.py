import lightning
import torch
from torch.utils.data import DataLoader
from workload import MICROBATCHES, Model, Samples, training_samples


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        return self.model(**batch)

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
trainer.fit(Module(), DataLoader(training_samples()), DataLoader(Samples(12, training=False)))
