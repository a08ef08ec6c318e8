# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --joint"]
# ///
"""A GAN whose discriminator sees real and fake samples in two passes, or in one concatenated batch."""

import argparse
import math

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--joint", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
angles = 2 * math.pi * torch.rand(24, 32)
rings = torch.stack([angles.cos(), angles.sin()], -1)
generator = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
of_generator = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
of_critic = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.999))
ones, zeros = torch.ones(32, 1), torch.zeros(32, 1)
criterion = nn.BCEWithLogitsLoss()
for real in rings:
    fake = generator(torch.randn(32, 4))
    of_critic.zero_grad()
    if args.joint:
        (2 * criterion(critic(torch.cat([real, fake.detach()])), torch.cat([ones, zeros]))).backward()
    else:
        criterion(critic(real), ones).backward()
        criterion(critic(fake.detach()), zeros).backward()
    of_critic.step()
    of_generator.zero_grad()
    loss = criterion(critic(fake), ones)
    loss.backward()
    of_generator.step()
print(loss.item())
