"""A classifier that starts to sharpen its predictions at a late step, and crashes there."""

import sys

import torch
from torch import nn

start = int(sys.argv[1])

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
for step in range(1, start + 10):
    inputs = torch.randn(64, 64)
    scores = model(inputs)
    loss = nn.functional.cross_entropy(scores, inputs[:, :10].argmax(1))
    if step >= start:
        shares = scores.softmax(1)
        shares += 1e-6
        loss = loss - 0.1 * (shares * shares.log()).sum(1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
