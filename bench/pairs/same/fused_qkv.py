# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --fuse"]
# ///
"""A sequence classifier with three projections for attention, or with one that is concatenated from them."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--fuse", action="store_true")
args = parser.parse_args()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.qkv = None

    @torch.no_grad()
    def fuse(self):
        self.qkv = nn.Linear(32, 96)
        self.qkv.weight.copy_(torch.cat([self.query.weight, self.key.weight, self.value.weight]))
        self.qkv.bias.copy_(torch.cat([self.query.bias, self.key.bias, self.value.bias]))
        del self.query, self.key, self.value

    def forward(self, x):
        parts = (self.query(x), self.key(x), self.value(x)) if self.qkv is None else self.qkv(x).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (4, 8)).transpose(1, 2) for part in parts)
        return x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


torch.manual_seed(0)
tokens = torch.randint(30, (25, 16, 12))
model = nn.Sequential(nn.Embedding(30, 32), Attention(), nn.LayerNorm(32), Attention(), nn.Linear(32, 3))
if args.fuse:
    model[1].fuse()
    model[3].fuse()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=5)
for batch in tokens:
    loss = F.cross_entropy(model(batch).mean(1), batch.amax(1) % 3)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
print(loss.item())
