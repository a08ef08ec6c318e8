# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py --kernel foreach", "python train.py --kernel fused"]
# ///
"""A classifier with dropout and two groups of parameters, under the foreach or the fused kernel of AdamW."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--kernel", default="foreach")
args = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(640, 16)
labels = (inputs[:, :4] * inputs[:, 4:8]).argmax(1)
model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.2), nn.Linear(64, 4))
groups = [
    {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": 0.1},
    {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=1e-2, amsgrad=True, **{args.kernel: True})
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
for _ in range(4):
    for x, y in DataLoader(TensorDataset(inputs, labels), 64, shuffle=True):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    scheduler.step()
print(loss.item())
