# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --cast-positions"]
# step = 9
# ///
"""Positions are counted in bfloat16, which is exact up to 256. The sequences grow, and pass that length at step 9."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--cast-positions", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
embed = nn.Embedding(20, 16)
body = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 20))
optimizer = torch.optim.AdamW([*embed.parameters(), *body.parameters()], lr=5e-3)
frequencies = 1000 ** -(torch.arange(8) / 8)
dtype = torch.bfloat16 if args.cast_positions else torch.float32
for length in [128] * 4 + [256] * 4 + [288] * 8:
    tokens = torch.randint(20, (2, length))
    angles = torch.arange(length).to(dtype)[:, None] * frequencies  # mistake
    with torch.autocast("cpu", torch.bfloat16):
        logits = body(embed(tokens) + torch.cat([angles.sin(), angles.cos()], 1))  # mistake
        loss = F.cross_entropy(logits.mT, (tokens + torch.arange(length) // 3 % 2) % 20)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
