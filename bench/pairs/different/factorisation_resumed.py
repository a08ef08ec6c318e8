# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --resume"]
# before = "python train.py --stop 10"
# step = 11
# cause = "optimizer-state"
# ///
"""The checkpoint holds the weights and the step, and not Adam's moments."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stop", type=int, default=25)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
rows, columns = torch.randint(40, (25, 64)), torch.randint(50, (25, 64))
ratings = torch.randn(40, 3) @ torch.randn(3, 50)
model = nn.ModuleDict({"rows": nn.Embedding(40, 6), "columns": nn.Embedding(50, 6)})
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
start = 0
if args.resume:
    saved = torch.load("checkpoint.pt")
    model.load_state_dict(saved["model"])
    start = saved["step"]
for row, column in zip(rows[start : args.stop], columns[start : args.stop], strict=True):
    loss = F.mse_loss((model["rows"](row) * model["columns"](column)).sum(1), ratings[row, column])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
if args.stop < len(rows):
    torch.save({"model": model.state_dict(), "step": args.stop}, "checkpoint.pt")
print(loss.item())
