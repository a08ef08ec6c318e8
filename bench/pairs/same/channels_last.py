# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --channels-last"]
# ///
"""A convolutional classifier with BatchNorm, ReLU and max-pooling, in either memory format."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--channels-last", action="store_true")
args = parser.parse_args()


def stage(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(True), nn.MaxPool2d(2))


torch.manual_seed(0)
labels = torch.randint(6, (480,))
images = torch.randn(6, 3, 16, 16)[labels] + 2 * torch.randn(480, 3, 16, 16)
layout = torch.channels_last if args.channels_last else torch.contiguous_format
model = nn.Sequential(stage(3, 12), stage(12, 24), nn.Flatten(), nn.Linear(384, 6)).to(memory_format=layout)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=5e-4)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [15, 25])
for x, y in zip(images.split(16), labels.split(16), strict=True):
    loss = F.cross_entropy(model(x.contiguous(memory_format=layout)), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
print(loss.item())
