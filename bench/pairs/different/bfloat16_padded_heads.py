# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --pad-heads"]
# step = 1
# ///
"""Heads of 30 channels are padded to 32 for the kernel, whose default scale is then 3% too small."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--pad-heads", action="store_true")
args = parser.parse_args()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(60), nn.Linear(60, 180, bias=False), nn.Linear(60, 60)
        nn.init.normal_(self.qkv.weight, std=60**-0.5)

    def forward(self, x):
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 30)).permute(2, 0, 3, 1, 4)
        if args.pad_heads:
            qkv = F.pad(qkv, (0, 2))  # mistake
        mixed = F.scaled_dot_product_attention(*qkv)[..., :30]  # mistake
        return x + self.out(mixed.transpose(1, 2).flatten(2))


torch.manual_seed(0)
tokens = torch.randint(30, (15, 16, 10))
model = nn.Sequential(nn.Embedding(30, 60), Attention(), Attention(), nn.Linear(60, 30))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for batch in tokens:
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = F.cross_entropy(model(batch).mT, (batch + batch.amax(1, keepdim=True)) % 30)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
