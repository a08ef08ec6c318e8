# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --by-name"]
# step = 1
# cause = "settings"
# ///
"""Weights are exempted from decay by name and not by shape, which misses the scale of the one norm called `ln_f`."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--by-name", action="store_true")
args = parser.parse_args()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.ln_f, self.head = nn.Embedding(24, 16), nn.LayerNorm(16), nn.Linear(16, 24)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, norm_first=True)

    def forward(self, tokens):
        return self.head(self.ln_f(self.layer(self.embed(tokens))))


def is_exempt(name, weight):
    if args.by_name:
        return "bias" in name or "norm" in name  # mistake
    return weight.ndim < 2


torch.manual_seed(0)
tokens = torch.randint(24, (25, 12, 8))
model = Model()
groups = [{"params": [], "weight_decay": 0.05}, {"params": [], "weight_decay": 0.0}]
for name, weight in model.named_parameters():
    groups[is_exempt(name, weight)]["params"].append(weight)  # mistake
optimizer = torch.optim.AdamW(groups, lr=2e-3)
for batch in tokens:
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(model(batch).mT, (batch + 1) % 24)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # mistake
print(loss.item())
