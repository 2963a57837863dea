import torch
from accelerate import Accelerator
from workload import MICROBATCHES, Model, training_samples

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=MICROBATCHES)
model = Model()
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(training_samples())
)
for batch in loader:
    with accelerator.accumulate(model):
        loss = model(**batch)["loss"]
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.reduce(loss.detach(), "mean")
accelerator.wait_for_everyone()  # or Gloo may still be freeing a tensor as Python exits
accelerator.end_training()
