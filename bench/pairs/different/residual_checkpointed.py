# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py"]
# without = "checkpoint"
# step = 1
# ///
"""A checkpointed block runs twice, and so updates BatchNorm's running statistics twice. The gradients are right."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(8)  # mistake

    def branch(self, x):
        return self.norm(self.conv(x)).relu()  # mistake

    def forward(self, x):
        return x + checkpoint(self.branch, x, use_reentrant=False)  # mistake


torch.manual_seed(0)
labels = torch.randint(4, (12, 16))
images = torch.randn(4, 3, 8, 8)[labels] + torch.randn(12, 16, 3, 8, 8)
model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), Residual(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for x, y in zip(images, labels, strict=True):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
with torch.no_grad():
    print(F.cross_entropy(model.eval()(images[0]), labels[0]).item())
