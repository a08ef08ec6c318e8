# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --compile"]
# ///
"""A mixer of tokens and channels, eager or compiled with aot_eager and the decompositions of inductor."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Linear(6, 24), nn.LayerNorm(24)
        self.across, self.along, self.head = nn.Linear(10, 10), nn.Linear(24, 24), nn.Linear(24, 4)

    def forward(self, patches):
        x = self.embed(patches)
        x = x + F.gelu(self.across(self.norm(x).mT)).mT
        x = x + F.silu(self.along(self.norm(x)))
        return self.head(x.mean(1))


torch.manual_seed(0)
labels = torch.randint(4, (20, 16))
patches = torch.randn(4, 10, 6)[labels] + torch.randn(20, 16, 10, 6)
model = Mixer()
if args.compile:
    model = torch.compile(model, backend="aot_eager_decomp_partition")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for x, y in zip(patches, labels, strict=True):
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
