# /// script
# dependencies = ["prodigyopt==1.1.2"]
#
# [tool.field]
# batch = 2
# ///
"""Trains a classifier with orthogonal and weight-normalized layers using Prodigy, which finds its own step size."""

import torch
from prodigyopt import Prodigy
from torch import nn
from torch.nn.utils.parametrizations import orthogonal, weight_norm
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
labels = torch.randint(4, (320,))
inputs = torch.randn(4, 16)[labels] + 1.5 * torch.randn(320, 16)
loader = DataLoader(TensorDataset(inputs[:256], labels[:256]), batch_size=32, shuffle=True)

model = nn.Sequential(orthogonal(nn.Linear(16, 16)), nn.Tanh(), weight_norm(nn.Linear(16, 4)))
optimizer = Prodigy(model.parameters(), lr=1.0, weight_decay=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=5 * len(loader))

for _ in range(5):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()

with torch.no_grad():
    held_out = nn.functional.cross_entropy(model(inputs[256:]), labels[256:])
print(f"result {held_out:.6g} {optimizer.param_groups[0]['d']:.6g}")
