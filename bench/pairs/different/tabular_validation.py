# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --validate"]
# step = 9
# ///
"""Validation after the first epoch leaves the model in eval mode, and BatchNorm on its running statistics."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--validate", action="store_true")
args = parser.parse_args()


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(12, 32, bias=False), nn.BatchNorm1d(32), nn.Linear(32, 1)

    def forward(self, x):
        x = self.first(x)
        x = self.norm(x)  # mistake
        return self.head(x.relu()).squeeze(1)


torch.manual_seed(0)
inputs = 2 * torch.randn(320, 12) + 1
labels = (inputs[:, 0] * inputs[:, 1] > 1).float()
model = Tabular()
optimizer = torch.optim.RMSprop(model.parameters(), lr=2e-3)
for _ in range(3):
    for x, y in zip(inputs[:256].split(32), labels[:256].split(32), strict=True):
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(x), y)
        loss.backward()
        optimizer.step()
    if args.validate:
        model.eval()  # mistake
        with torch.no_grad():
            print("accuracy:", ((model(inputs[256:]) > 0) == labels[256:]).float().mean().item())
print(loss.item())
