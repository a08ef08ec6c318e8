# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py --attention sdpa", "python train.py --attention eager"]
# ///
"""A decoder with bfloat16 weights, by scaled_dot_product_attention or by its formula with a float32 softmax."""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--attention", default="sdpa")
args = parser.parse_args()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.between = nn.RMSNorm(48, 1e-5), nn.RMSNorm(48, 1e-5)
        self.qkv, self.out = nn.Linear(48, 144, bias=False), nn.Linear(48, 48, bias=False)
        self.mlp = nn.Sequential(nn.Linear(48, 96), nn.SiLU(), nn.Linear(96, 48))

    def forward(self, x):
        q, k, v = self.qkv(self.before(x)).unflatten(-1, (3, 4, 12)).permute(2, 0, 3, 1, 4)
        if args.attention == "sdpa":
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = (q @ k.mT * 12**-0.5).float() + torch.full((16, 16), -math.inf).triu(1)
            mixed = scores.softmax(-1).to(v.dtype) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.between(x))


torch.manual_seed(0)
tokens = torch.randint(1, 4, (20, 8, 17)).cumsum(-1) % 32
model = nn.Sequential(nn.Embedding(32, 48), Block(), Block(), nn.Linear(48, 32)).to(torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
for batch in tokens:
    loss = F.cross_entropy(model(batch[:, :-1]).float().flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
