# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --dispatch"]
# ///
"""Two of four experts for each token under autocast: all experts run and are masked, or tokens are sent to theirs."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--dispatch", action="store_true")
args = parser.parse_args()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(24, 4, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(24, 32), nn.GELU(), nn.Linear(32, 24)) for _ in range(4))

    def forward(self, x):
        scores, chosen = self.router(x).float().topk(2)
        shares = scores.softmax(-1)
        if not args.dispatch:
            gates = shares.new_zeros(len(x), 4).scatter(1, chosen, shares)
            return x + torch.einsum("te,etd->td", gates, torch.stack([expert(x) for expert in self.experts]))
        mixed = x.float()
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            mixed = mixed.index_add(0, rows, shares[rows, slots, None] * expert(x[rows]))
        return mixed


torch.manual_seed(0)
inputs = torch.randn(20, 96, 10)
labels = (inputs[..., :5] * inputs[..., 5:]).argmax(-1)
model = nn.Sequential(nn.Linear(10, 24), Experts(), nn.Linear(24, 5))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
for x, y in zip(inputs, labels, strict=True):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print(loss.item())
