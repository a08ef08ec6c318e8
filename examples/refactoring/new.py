"""The same as old.py, with the attention of torch."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
project = torch.nn.Linear(4, 12)
optimizer = torch.optim.SGD(project.parameters(), lr=0.1)
for x in torch.randn(5, 2, 6, 4):
    q, k, v = project(x).chunk(3, dim=-1)
    out = F.scaled_dot_product_attention(q, k, v)
    loss = F.mse_loss(out, x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
