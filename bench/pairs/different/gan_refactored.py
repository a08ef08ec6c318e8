# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --refactored"]
# step = 2
# ///
"""A helper clears gradients after each update, so the critic keeps those that the generator's loss gave it."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--refactored", action="store_true")
args = parser.parse_args()


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def update_refactored(optimizer, loss):
    loss.backward()  # mistake
    optimizer.step()
    optimizer.zero_grad()  # mistake


torch.manual_seed(0)
samples = torch.randn(20, 32, 2) * torch.tensor([0.3, 1.0]) + 2
generator = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, 2))
critic = nn.Sequential(nn.Linear(2, 24), nn.LeakyReLU(0.2), nn.Linear(24, 1))
of_generator = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.9))
of_critic = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.9))
descend = update_refactored if args.refactored else update
for real in samples:
    fake = generator(torch.randn(32, 4))
    descend(of_critic, F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean())
    loss = F.softplus(-critic(fake)).mean()
    descend(of_generator, loss)
print(loss.item())
