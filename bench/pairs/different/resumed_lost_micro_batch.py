# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --resume"]
# before = "python train.py --stop 97"
# step = 7
# ///
"""A checkpoint is taken one micro-batch into an accumulation of 16, without its gradient, so one update loses 6%."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stop", type=int, default=192)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(192, 8, 10)
targets = 1 + torch.tanh(inputs @ torch.randn(10, 2))
model = nn.Sequential(nn.Linear(10, 24), nn.LayerNorm(24), nn.SiLU(), nn.Linear(24, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
start = 0
if args.resume:
    saved = torch.load("checkpoint.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["seen"]  # mistake
for index in range(start, args.stop):  # mistake
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.mse_loss(model(inputs[index]), targets[index]) / 16
    loss.backward()  # mistake
    if (index + 1) % 16 == 0:
        optimizer.step()
        optimizer.zero_grad()
if args.stop < len(inputs):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "seen": args.stop}, "checkpoint.pt")
print(loss.item())
