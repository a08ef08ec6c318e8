# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py"]
# without = "compile"
# ///
"""A classifier whose forward pass and loss are compiled by inductor."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
inputs = torch.randn(15, 32, 16)
labels = (inputs @ torch.randn(16, 5)).argmax(-1)
model = nn.Sequential(nn.Linear(16, 48), nn.LayerNorm(48), nn.GELU(), nn.Linear(48, 5))
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)


@torch.compile
def objective(x, y):
    return F.cross_entropy(model(x), y)


for x, y in zip(inputs, labels, strict=True):
    optimizer.zero_grad()
    loss = objective(x, y)
    loss.backward()
    optimizer.step()
print(loss.item())
