# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --split"]
# ///
"""Gated feed-forward blocks with one projection for gate and value, or ported to two under other names."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--split", action="store_true")
args = parser.parse_args()


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj, self.down_proj = nn.Linear(24, 80, bias=False), nn.Linear(40, 24, bias=False)

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return x + self.down_proj(F.silu(gate) * up)


class Split(nn.Module):
    def __init__(self, packed):
        super().__init__()
        self.w2 = nn.Linear(40, 24, bias=False)
        self.w1, self.w3 = nn.Linear(24, 40, bias=False), nn.Linear(24, 40, bias=False)
        gate, up = packed.gate_up_proj.weight.chunk(2)
        self.load_state_dict({"w1.weight": gate, "w2.weight": packed.down_proj.weight, "w3.weight": up})

    def forward(self, x):
        return x + self.w2(F.silu(self.w1(x)) * self.w3(x))


torch.manual_seed(0)
inputs = torch.randn(30, 32, 8)
targets = inputs[..., :2] * inputs[..., 2:4]
model = nn.Sequential(nn.Linear(8, 24), Packed(), Packed(), nn.Linear(24, 2))
if args.split:
    model[1], model[2] = Split(model[1]), Split(model[2])
optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3, momentum=0.5)
for x, y in zip(inputs, targets, strict=True):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print(loss.item())
