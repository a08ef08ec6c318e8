# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --detach"]
# step = 1
# ///
"""Spectral normalisation of one layer computes its singular value under no_grad. The forward pass is right."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--detach", action="store_true")
args = parser.parse_args()


class Spectral(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("u", F.normalize(torch.randn(outputs), dim=0))

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            with torch.no_grad():
                v = F.normalize(self.u @ self.weight, dim=0)
                self.u = F.normalize(self.weight @ v, dim=0)
            with torch.set_grad_enabled(not args.detach):  # mistake
                sigma = self.u @ self.weight @ v  # mistake
        return F.linear(x, self.weight / sigma, self.bias)  # mistake


torch.manual_seed(0)
signs = torch.tensor([1.0, -1.0]).repeat(24)
samples = torch.randn(20, 48, 10) + 0.3 * signs[:, None]
critic = nn.Sequential(nn.Linear(10, 48), nn.LeakyReLU(0.2), Spectral(48, 48), nn.LeakyReLU(0.2), nn.Linear(48, 1))
optimizer = torch.optim.Adam(critic.parameters(), lr=4e-4, betas=(0.5, 0.999))
for x in samples:
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.softplus(-signs * critic(x).squeeze(1)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
