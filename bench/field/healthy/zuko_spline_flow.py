# /// script
# dependencies = ["zuko==1.6.0"]
#
# [tool.field]
# batch = 1
# ///
"""Trains a conditional neural spline flow on a curved density by maximum likelihood."""

import torch
import zuko
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
context = 2 * torch.rand(640, 1) - 1
first = torch.randn(640, 1)
samples = torch.cat([first, 0.5 * context * first**2 + 0.3 * torch.randn(640, 1)], dim=1)
loader = DataLoader(TensorDataset(samples[:512], context[:512]), batch_size=64, shuffle=True)

flow = zuko.flows.NSF(features=2, context=1, transforms=3, hidden_features=(32, 32))
optimizer = torch.optim.Adam(flow.parameters(), lr=3e-3)

for _ in range(3):
    for x, c in loader:
        loss = -flow(c).log_prob(x).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(flow.parameters(), 5.0)
        optimizer.step()

with torch.no_grad():
    held_out = flow(context[512:])
    print(f"result {-held_out.log_prob(samples[512:]).mean():.6g} {held_out.sample().std():.6g}")
