# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py --batch 48", "python train.py --batch 16 --accumulate 3"]
# ///
"""A classifier with Nesterov momentum and a cosine schedule, on one batch or on three accumulated ones."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=48)
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(480, 20)
labels = (inputs @ torch.randn(20, 5)).argmax(1)
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 5))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
loader = DataLoader(TensorDataset(inputs, labels), args.batch, shuffle=True)
for _ in range(5):
    for index, (x, y) in enumerate(loader, 1):
        loss = F.cross_entropy(model(x), y, label_smoothing=0.05)
        (loss / args.accumulate).backward()
        if index % args.accumulate == 0:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
print(loss.item())
