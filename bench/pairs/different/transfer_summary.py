# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --summary"]
# step = 1
# cause = "weights"
# ///
"""Printing a summary draws a random image before the new head is made, which then starts from other weights."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--summary", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
labels = torch.randint(3, (15, 16))
images = torch.randn(3, 1, 10, 10)[labels] + torch.randn(15, 16, 1, 10, 10)
backbone = nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 12, 3), nn.ReLU(), nn.Flatten())
if args.summary:
    with torch.no_grad():
        print("features:", backbone(torch.randn(1, 1, 10, 10)).shape)
head = nn.Linear(48, 3)
optimizer = torch.optim.Adam([{"params": backbone.parameters(), "lr": 1e-4}, {"params": head.parameters()}], lr=3e-3)
for x, y in zip(images, labels, strict=True):
    loss = F.cross_entropy(head(backbone(x)), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
