# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --micro-batch 16"]
# step = 6
# cause = "factor"
# ///
"""Accumulation divides by 48 also for the last batch of an epoch, which has 46 images and so loses 4%."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--micro-batch", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(0)
labels = torch.randint(5, (286,))
images = torch.randn(5, 2, 8, 8)[labels] + 2 * torch.randn(286, 2, 8, 8)
model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.GELU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(72, 5))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for _ in range(3):
    for batch, answers in DataLoader(TensorDataset(images, labels), 48):
        optimizer.zero_grad()
        if args.micro_batch:
            for x, y in zip(batch.split(args.micro_batch), answers.split(args.micro_batch), strict=True):
                with torch.autocast("cpu", dtype=torch.bfloat16):
                    loss = F.cross_entropy(model(x), y, reduction="sum") / 48  # mistake
                loss.backward()
        else:
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = F.cross_entropy(model(batch), answers)
            loss.backward()
        optimizer.step()
print(loss.item())
