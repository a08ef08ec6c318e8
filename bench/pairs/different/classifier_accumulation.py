# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py --batch 32", "python train.py --batch 16 --accumulate 2"]
# step = 6
# cause = "settings"
# ///
"""The scheduler steps with every micro-batch, so that the rate falls after five updates and not after ten."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(768, 14)
data = TensorDataset(inputs, (inputs @ torch.randn(14, 4)).argmax(1))
model = nn.Sequential(nn.Linear(14, 48), nn.SiLU(), nn.Linear(48, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10, gamma=0.8)
for index, (x, y) in enumerate(DataLoader(data, args.batch), 1):
    loss = F.cross_entropy(model(x), y) / args.accumulate
    loss.backward()
    if index % args.accumulate == 0:
        optimizer.step()
        optimizer.zero_grad()
    scheduler.step()  # mistake
print(loss.item())
