# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --own-norm"]
# step = 1
# ///
"""A rewritten LayerNorm takes the unbiased variance of 16 channels, so its output is 3% too small."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--own-norm", action="store_true")
args = parser.parse_args()


class OwnNorm(nn.LayerNorm):
    def forward(self, x):
        wide = x.float()
        variance = wide.var(-1, keepdim=True)  # mistake
        normed = (wide - wide.mean(-1, keepdim=True)) * (variance + self.eps).rsqrt()  # mistake
        return normed.to(x.dtype) * self.weight + self.bias  # mistake


torch.manual_seed(0)
inputs = torch.randn(20, 64, 20).to(torch.bfloat16)
labels = inputs[..., :5].argmax(-1)
norm = OwnNorm if args.own_norm else nn.LayerNorm
model = nn.Sequential(nn.Linear(20, 16), norm(16), nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 5)).to(torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for x, y in zip(inputs, labels, strict=True):
    loss = F.cross_entropy(model(x).float(), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
