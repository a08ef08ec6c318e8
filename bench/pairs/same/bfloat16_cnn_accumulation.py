# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --accumulate 3"]
# ///
"""A convolutional classifier with GroupNorm, ReLU and max-pooling under autocast, with or without accumulation."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()


def stage(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(4, after), nn.ReLU(), nn.MaxPool2d(2))


torch.manual_seed(0)
labels = torch.randint(4, (20, 24))
images = torch.randn(4, 1, 12, 12)[labels] + 1.5 * torch.randn(20, 24, 1, 12, 12)
model = nn.Sequential(stage(1, 8), stage(8, 16), nn.Flatten(), nn.Linear(144, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for batch, answers in zip(images, labels, strict=True):
    for x, y in zip(batch.chunk(args.accumulate), answers.chunk(args.accumulate), strict=True):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(x), y) / args.accumulate
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
