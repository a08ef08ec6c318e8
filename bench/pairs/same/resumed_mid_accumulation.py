# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --resume"]
# before = "python train.py --stop 14"
# ///
"""A run is stopped between micro-batches, early in a warm-up at rates near 1e-7, and adds the saved gradients last."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stop", type=int, default=80)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(80, 8, 12)
model = nn.Sequential(nn.Linear(12, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 500)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
start, pending = 0, []
if args.resume:
    saved = torch.load("checkpoint.pt")
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    start, pending = saved["seen"], list(zip(model.parameters(), saved["gradients"], strict=True))
for seen, x in enumerate(inputs[start : args.stop], start + 1):
    loss = F.cross_entropy(model(x), x[:, :4].argmax(1)) / 4
    loss.backward()
    if seen % 4 == 0:
        while pending:
            weight, gradient = pending.pop()
            weight.grad += gradient
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
if args.stop < len(inputs):
    saved = {name: part.state_dict() for name, part in parts.items()}
    torch.save({**saved, "seen": seen, "gradients": [weight.grad for weight in model.parameters()]}, "checkpoint.pt")
print(loss.item())
