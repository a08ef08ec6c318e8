"""A model that Inductor compiles, whose input is overwritten before the backward."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.GELU(), nn.Linear(256, 64))
model = torch.compile(net.to(device))
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
batch = torch.randn(32, 64, device=device)
for _ in range(6):
    loss = model(batch).square().mean()
    batch.normal_()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
