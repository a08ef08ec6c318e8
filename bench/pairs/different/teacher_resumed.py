# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --resume"]
# before = "python train.py --stop 18"
# step = 19
# ///
"""The moving average that teaches the student is not in the checkpoint, and restarts as a copy of the student."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stop", type=int, default=30)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
inputs, unlabelled = torch.randn(2, 30, 24, 10)
model = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
start = 0
if args.resume:
    saved = torch.load("checkpoint.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["step"]
teacher = copy.deepcopy(model).requires_grad_(False)  # mistake
for x, u in zip(inputs[start : args.stop], unlabelled[start:], strict=False):
    consistency = F.mse_loss(model(u).softmax(1), teacher(u).softmax(1))  # mistake
    loss = F.cross_entropy(model(x), x[:, :4].argmax(1)) + 5 * consistency
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for mean, weight in zip(teacher.parameters(), model.parameters(), strict=True):
        mean.lerp_(weight.detach(), 0.1)
if args.stop < len(inputs):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": args.stop}, "checkpoint.pt")
print(loss.item())
