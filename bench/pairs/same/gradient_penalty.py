# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --closed-form"]
# ///
"""A critic under weight norm whose gradient penalty is by double backward, or from the closed form of the slope."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

parser = argparse.ArgumentParser()
parser.add_argument("--closed-form", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
reals, fakes = torch.randn(40, 32, 6).sign() + 0.5, torch.randn(40, 32, 6)
first, second = weight_norm(nn.Linear(6, 24)), weight_norm(nn.Linear(24, 24))
critic = nn.Sequential(first, nn.Softplus(), second, nn.Tanh(), nn.Linear(24, 1))
optimizer = torch.optim.Adam(critic.parameters(), lr=0.01, betas=(0.0, 0.9))
for real, fake in zip(reals, fakes, strict=True):
    between = real.lerp(fake, torch.rand(32, 1))
    if args.closed_form:
        hidden = first(between)
        outer = critic[-1].weight * (1 - second(F.softplus(hidden)).tanh().square())
        slope = (outer @ second.weight * hidden.sigmoid()) @ first.weight
    else:
        (slope,) = torch.autograd.grad(critic(between.requires_grad_()).sum(), between, create_graph=True)
    loss = critic(fake).mean() - critic(real).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
