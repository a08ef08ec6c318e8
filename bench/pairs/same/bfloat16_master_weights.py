# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --masters"]
# ///
"""Mixed precision by autocast, or by a bfloat16 model whose optimizer holds float32 master copies."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--masters", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(30, 48, 14)
labels = inputs[..., :6].argmax(-1)
model = nn.Sequential(nn.Linear(14, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 6))
masters = list(model.parameters())
if args.masters:
    masters = [weight.detach().clone().requires_grad_() for weight in masters]
    model, inputs = model.to(torch.bfloat16), inputs.to(torch.bfloat16)
optimizer = torch.optim.AdamW(masters, lr=2e-3)
for x, y in zip(inputs, labels, strict=True):
    with torch.autocast("cpu", torch.bfloat16, enabled=not args.masters):
        loss = F.cross_entropy(model(x).float(), y)
    model.zero_grad()
    loss.backward()
    if args.masters:
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.float()
    optimizer.step()
    if args.masters:
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master.data)
print(loss.item())
