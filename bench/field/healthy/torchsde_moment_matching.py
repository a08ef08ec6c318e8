# /// script
# dependencies = ["torchsde==0.2.6"]
#
# [tool.field]
# batch = 2
# ///
"""Trains the drift and diffusion of a neural SDE to match the moments of an Ornstein-Uhlenbeck process."""

import torch
import torchsde
from torch import nn


class NeuralSDE(nn.Module):
    noise_type = "diagonal"
    sde_type = "ito"

    def __init__(self):
        super().__init__()
        self.drift = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
        self.diffusion = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1), nn.Sigmoid())

    def f(self, t, y):
        return self.drift(y)

    def g(self, t, y):
        return self.diffusion(y)


torch.manual_seed(0)
times = torch.linspace(0, 1, 5)
mean = torch.exp(-times[1:, None])
spread = 0.3 * ((1 - mean**2) / 2).sqrt()
sde = NeuralSDE()
optimizer = torch.optim.Adam(sde.parameters(), lr=2e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)

for step in range(20):
    brownian = torchsde.BrownianInterval(0.0, 1.0, size=(64, 1), entropy=step)
    paths = torchsde.sdeint(sde, torch.ones(64, 1), times, bm=brownian, method="milstein", dt=0.125)[1:]
    loss = nn.functional.mse_loss(paths.mean(dim=1), mean) + nn.functional.mse_loss(paths.std(dim=1), spread)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
print(f"result {loss.item():.6g}")
