# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --interleave"]
# ///
"""All projections of all blocks start equal. A port interleaves q, k and v by head, and lists its blocks backwards."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--interleave", action="store_true")
args = parser.parse_args()


class Block(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(24), copy.deepcopy(linear)
        if args.interleave:
            self.qkv = nn.Parameter(torch.stack([linear.weight.detach().view(3, 8, 24)] * 3, 1).view(72, 24))
        else:
            self.projections = nn.ModuleList(copy.deepcopy(linear) for _ in range(3))

    def forward(self, x):
        normed = self.norm(x)
        if args.interleave:
            q, k, v = F.linear(normed, self.qkv).unflatten(-1, (3, 24)).transpose(1, 2).chunk(3, -1)
        else:
            q, k, v = (layer(normed).unflatten(-1, (3, 8)).transpose(1, 2) for layer in self.projections)
        return x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


torch.manual_seed(0)
tokens = torch.randint(17, (25, 12, 10))
embed, head, block = nn.Embedding(17, 24), nn.Linear(24, 17), Block(nn.Linear(24, 24, bias=False))
blocks = nn.ModuleList(copy.deepcopy(block) for _ in range(3))
model = nn.ModuleList([embed, blocks, head])
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for batch in tokens:
    x = embed(batch)
    for block in reversed(blocks) if args.interleave else blocks:
        x = block(x)
    loss = F.cross_entropy(head(x).mT, batch.cummax(1).values)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
