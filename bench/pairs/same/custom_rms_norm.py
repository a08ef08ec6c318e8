# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --custom"]
# ///
"""A regressor whose RMS normalisation is torch's, or a Function with its own backward."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--custom", action="store_true")
args = parser.parse_args()


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x * scale, scale, weight)
        return x * scale * weight

    @staticmethod
    def backward(ctx, grad):
        normed, scale, weight = ctx.saved_tensors
        inner = grad * weight
        return scale * (inner - normed * (inner * normed).mean(-1, keepdim=True)), (grad * normed).sum(0)


class CustomNorm(nn.RMSNorm):
    def forward(self, x):
        return Normalise.apply(x, self.weight)


torch.manual_seed(0)
inputs = torch.randn(30, 32, 12)
targets = torch.sin(inputs @ torch.randn(12, 2) / 2)
norm = CustomNorm if args.custom else nn.RMSNorm
model = nn.Sequential(nn.Linear(12, 40), norm(40, 1e-6), nn.Mish(), nn.Linear(40, 40), norm(40, 1e-6), nn.Linear(40, 2))
optimizer = torch.optim.RAdam(model.parameters(), lr=1e-2)
for x, y in zip(inputs, targets, strict=True):
    loss = F.huber_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
