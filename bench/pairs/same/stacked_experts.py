# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --stack"]
# ///
"""Experts that are noisy copies of one, routed top-1 at a high rate: in a list, or stacked and transposed."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stack", action="store_true")
args = parser.parse_args()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 6, bias=False)
        up, down = (torch.randn(shape) / 5 + torch.randn(6, *shape) / 1000 for shape in ((28, 16), (16, 28)))
        if args.stack:
            self.up, self.down = nn.Parameter(up.mT.contiguous()), nn.Parameter(down.mT.contiguous())
        else:
            self.up, self.down = (nn.ParameterList(weight.clone() for weight in stack) for stack in (up, down))

    def forward(self, x):
        share, chosen = self.router(x).softmax(-1).max(-1)
        if args.stack:
            mixed = ((x[:, None] @ self.up[chosen]).relu() @ self.down[chosen]).squeeze(1)
        else:
            mixed = torch.zeros_like(x)
            for index, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
                mixed[chosen == index] = F.linear(F.linear(x[chosen == index], up).relu(), down)
        return x + share[:, None] * mixed


torch.manual_seed(0)
inputs = torch.randn(50, 48, 12)
labels = (inputs[..., :6] * inputs[..., 6:]).argmax(-1)
model = nn.Sequential(nn.Linear(12, 16), Experts(), nn.LayerNorm(16), Experts(), nn.Linear(16, 6))
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
for x, y in zip(inputs, labels, strict=True):
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
