# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --checkpoint"]
# step = 1
# ///
"""Reentrant checkpointing after frozen embeddings gives the adapters no gradient, and only the head trains."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint", action="store_true")
args = parser.parse_args()


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(24, 24).requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(24, 4) / 5), nn.Parameter(torch.zeros(4, 24))

    def forward(self, x):
        return x + F.gelu(self.base(x) + x @ self.down @ self.up)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 24).requires_grad_(False)
        self.blocks = nn.ModuleList([Adapted(), Adapted()])
        self.head = nn.Linear(24, 3)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True) if args.checkpoint else block(x)  # mistake
        return self.head(x.mean(1))


torch.manual_seed(0)
tokens = torch.randint(40, (15, 16, 6))
model = Classifier()
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=5e-3)
for batch in tokens:
    loss = F.cross_entropy(model(batch), batch.amin(1) % 3)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
