# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py --attention sdpa", "python train.py --attention eager"]
# ///
"""A decoder with grouped queries and a tied head, by scaled_dot_product_attention or by its formula."""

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
        self.norm = nn.LayerNorm(32)
        self.q, self.kv, self.out = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        normed = self.norm(x)
        q = self.q(normed).unflatten(-1, (4, 8)).transpose(1, 2)
        k, v = self.kv(normed).unflatten(-1, (4, 8)).transpose(1, 2).chunk(2, 1)
        if args.attention == "sdpa":
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
            future = torch.ones(16, 16, dtype=torch.bool).triu(1)
            mixed = (q @ k.mT / math.sqrt(8)).masked_fill(future, -math.inf).softmax(-1) @ v
        return x + self.out(mixed.transpose(1, 2).flatten(2))


torch.manual_seed(0)
tokens = (torch.randint(40, (40, 8, 1)) + torch.randint(1, 4, (40, 8, 1)) * torch.arange(17)) % 40
model = nn.Sequential(nn.Embedding(40, 32), Block(), Block(), nn.LayerNorm(32), nn.Linear(32, 40, bias=False))
model[0].weight = model[-1].weight
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=40)
for batch in tokens:
    loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
print(loss.item())
