# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --in-backward"]
# ///
"""Each weight has its own Adam, which steps after the backward pass, or fused and inside it as the gradient arrives."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--in-backward", action="store_true")
args = parser.parse_args()


def update(weight):
    optimizers[weight].step()
    optimizers[weight].zero_grad()


torch.manual_seed(0)
inputs = torch.randn(12, 32, 10)
targets = torch.tanh(inputs @ torch.randn(10, 3))
first, second, third = (nn.Linear(*shape, bias=False) for shape in ((10, 24), (24, 24), (24, 3)))
model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)
optimizers = {weight: torch.optim.Adam([weight], lr=0.01, fused=args.in_backward) for weight in model.parameters()}
if args.in_backward:
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
for x, y in zip(inputs, targets, strict=True):
    loss = F.mse_loss(model(x), y)
    loss.backward()
    if not args.in_backward:
        for weight in reversed(optimizers):
            update(weight)
print(loss.item())
