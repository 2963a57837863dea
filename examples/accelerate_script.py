"""A Hugging Face Accelerate script that knows nothing of commlens.

commlens run -o runs/hf -- torchrun --standalone --nproc-per-node 2 examples/accelerate_script.py
commlens report runs/hf
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main() -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    inputs = torch.randn(640, 64)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=16)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for batch, target in loader:
        loss = nn.functional.mse_loss(model(batch), target)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        mean_loss = accelerator.gather(loss.detach()).mean()
    accelerator.print(f"loss: {mean_loss:.3f}")
    accelerator.wait_for_everyone()  # or Gloo may still be freeing a tensor as Python exits
    accelerator.end_training()


if __name__ == "__main__":
    main()
