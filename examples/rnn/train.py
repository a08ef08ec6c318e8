"""Crashes at its second step: `h` still has the graph of the first."""

import torch
from torch import nn

torch.manual_seed(0)
rnn, batches = nn.GRUCell(4, 4), torch.randn(6, 8, 4)
optimizer = torch.optim.SGD(rnn.parameters(), lr=0.1)
h = torch.zeros(8, 4)
for index in torch.randperm(6):
    h = rnn(batches[index], h)
    loss = (h - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
