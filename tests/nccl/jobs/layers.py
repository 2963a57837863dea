"""A model whose layers take a known time on the GPU, so that the host runs ahead as in training."""

import torch
from torch import nn

STEPS, WIDTH = 18, 64


class Kernels(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        torch.cuda._sleep(4_000_000)
        return values.clone()

    @staticmethod
    def backward(context, gradients):
        torch.cuda._sleep(8_000_000)
        return gradients


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, values):
        return Kernels.apply(super().forward(values)).tanh()


def layers(count=4):
    torch.manual_seed(0)
    return nn.Sequential(*(Layer() for _ in range(count))).cuda()


def loader(seed, batches=STEPS):
    samples = torch.randn(4 * batches, WIDTH, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.DataLoader(samples.cuda(), batch_size=4)


def train(model, seed):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in loader(seed):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses
