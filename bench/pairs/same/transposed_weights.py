# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --transposed"]
# ///
"""An autoencoder of Linear layers, or of layers that keep their weights transposed, as GPT-2's do."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--transposed", action="store_true")
args = parser.parse_args()


class Transposed(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.kernel = nn.Parameter(linear.weight.detach().T.contiguous())
        self.offset = nn.Parameter(linear.bias.detach().clone())

    def forward(self, x):
        return x @ self.kernel + self.offset


torch.manual_seed(0)
data = torch.tanh(torch.randn(640, 5) @ torch.randn(5, 36))
layers = [nn.Linear(36, 36), nn.GELU(), nn.Linear(36, 6), nn.Linear(6, 48), nn.GELU(), nn.Linear(48, 36)]
if args.transposed:
    layers = [Transposed(layer) if isinstance(layer, nn.Linear) else layer for layer in layers]
model = nn.Sequential(*layers)
optimizer = torch.optim.NAdam(model.parameters(), lr=3e-3)
for batch in data.split(32):
    loss = F.mse_loss(model(batch), batch)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
