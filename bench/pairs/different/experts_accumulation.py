# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --accumulate 4"]
# step = 1
# ///
"""The balancing loss of a mixture of experts is a product of means, which accumulation takes over each micro-batch."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()


class Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.router, self.head = nn.Linear(12, 24), nn.Linear(24, 4), nn.Linear(24, 6)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 24)) for _ in range(4))

    def forward(self, x):
        x = self.embed(x)
        shares = self.router(x).softmax(-1)
        chosen = F.one_hot(shares.argmax(-1), 4).to(x.dtype)
        outputs = torch.stack([expert(x) for expert in self.experts], 1)
        balance = 4 * (chosen.mean(0) * shares.mean(0)).sum()  # mistake
        return self.head(x + ((chosen * shares)[..., None] * outputs).sum(1)), balance


torch.manual_seed(0)
inputs = torch.randn(20, 64, 12)
model = Switch()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for batch in inputs:
    optimizer.zero_grad()
    for x in batch.chunk(args.accumulate):
        logits, balance = model(x)
        loss = F.cross_entropy(logits, x[:, :6].abs().argmax(1)) + 0.02 * balance
        (loss / args.accumulate).backward()
    optimizer.step()
print(loss.item())
