# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --merged"]
# ///
"""LoRA on a frozen network under autocast, as a side branch or added to the weight before the product."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--merged", action="store_true")
args = parser.parse_args()


class Adapted(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.base = nn.Linear(before, after).requires_grad_(False)
        self.down, self.up = nn.Linear(before, 4, bias=False), nn.Linear(4, after, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        if args.merged:
            return F.linear(x, self.base.weight + 2 * self.up.weight @ self.down.weight, self.base.bias)
        return self.base(x) + 2 * self.up(self.down(x))


torch.manual_seed(0)
inputs = torch.randn(25, 48, 24)
labels = (inputs @ torch.randn(24, 6)).argmax(-1)
model = nn.Sequential(Adapted(24, 64), nn.GELU(), Adapted(64, 64), nn.GELU(), Adapted(64, 6))
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=5e-3)
for x, y in zip(inputs, labels, strict=True):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
