"""Learns distances between items. At step 40,000 an item is paired with itself, and the weights turn NaN."""

import torch
from torch import nn

torch.manual_seed(0)
left = torch.randint(50, (40_010, 2))
right = left + 50
right[39_999, 1] = left[39_999, 1]
embed = nn.Embedding(100, 4)
optimizer = torch.optim.SGD(embed.parameters(), lr=0.001)
for step in range(len(left)):
    squares = (embed(left[step]) - embed(right[step])).square().sum(-1)
    loss = squares.sqrt().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("weights are finite:", embed.weight.isfinite().all().item())
