# /// script
# dependencies = ["torchdiffeq==0.2.5"]
#
# [tool.field]
# batch = 1
# ///
"""Trains a neural ODE on pieces of a damped oscillation with an adaptive solver and the adjoint method."""

import torch
from torch import nn
from torchdiffeq import odeint, odeint_adjoint


class Dynamics(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))

    def forward(self, t, y):
        return self.net(y)


torch.manual_seed(0)
times = torch.linspace(0, 8, 81)
rotation = torch.tensor([[-0.1, 1.0], [-1.0, -0.1]])
path = odeint(lambda t, y: y @ rotation, torch.tensor([1.5, 0.0]), times)

dynamics = Dynamics()
optimizer = torch.optim.RMSprop(dynamics.parameters(), lr=3e-3)
for _ in range(20):
    starts = torch.randint(75, (16,))
    target = path[starts + torch.arange(6)[:, None]]
    optimizer.zero_grad()
    predicted = odeint_adjoint(dynamics, target[0], times[:6], rtol=1e-4, atol=1e-6, method="dopri5")
    loss = (predicted - target).abs().mean()
    loss.backward()
    optimizer.step()

with torch.no_grad():
    error = (odeint(dynamics, path[0], times, rtol=1e-4, atol=1e-6) - path).abs().mean()
print(f"result {loss.item():.6g} {error:.6g}")
