# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --ported"]
# step = 1
# ///
"""A port of rotary positions pairs the halves of a head where the original pairs neighbouring channels."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--ported", action="store_true")
args = parser.parse_args()

ANGLES = torch.arange(12)[:, None] * 100 ** (-torch.arange(4) / 4)


def rotate(x):
    pairs = torch.view_as_complex(x.unflatten(-1, (4, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(ANGLES), ANGLES)).flatten(-2)


def rotate_ported(x):
    a, b = x.chunk(2, -1)  # mistake
    cos, sin = ANGLES.cos(), ANGLES.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)  # mistake


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.rotate = rotate_ported if args.ported else rotate

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        q, k = self.rotate(q), self.rotate(k)  # mistake
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


torch.manual_seed(0)
tokens = torch.randint(16, (15, 8, 12))
model = nn.Sequential(nn.Embedding(16, 32), Attention(), Attention(), nn.Linear(32, 16))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for batch in tokens:
    loss = F.cross_entropy(model(batch)[:, 2:].mT, batch[:, :-2])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
