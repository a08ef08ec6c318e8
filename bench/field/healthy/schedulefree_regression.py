# /// script
# dependencies = ["schedulefree==1.4.1"]
#
# [tool.field]
# batch = 1
# ///
"""Trains a regression network with schedule-free AdamW, switching to the averaged weights for each validation."""

import schedulefree
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
inputs = torch.randn(320, 10)
targets = torch.tanh(inputs @ torch.randn(10, 2) / 2) + 0.05 * torch.randn(320, 2)
loader = DataLoader(TensorDataset(inputs[:256], targets[:256]), batch_size=32, shuffle=True)

model = nn.Sequential(nn.Linear(10, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 2))
groups = [
    {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
    {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
]
optimizer = schedulefree.AdamWScheduleFree(groups, lr=2e-2, warmup_steps=4)

for _ in range(4):
    model.train()
    optimizer.train()
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    model.eval()
    optimizer.eval()
    with torch.no_grad():
        print(f"result {nn.functional.mse_loss(model(inputs[256:]), targets[256:]):.6g}")
