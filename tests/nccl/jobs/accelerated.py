import torch
from accelerate import Accelerator
from layers import STEPS, layers, loader

accelerator = Accelerator(gradient_accumulation_steps=2, rng_types=[])
model = layers(2)
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer, batches = accelerator.prepare(model, optimizer, loader(0, batches=4 * STEPS))
results = []
for batch in batches:
    with accelerator.accumulate(model):
        loss = model(batch).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    results.append(loss.detach())
