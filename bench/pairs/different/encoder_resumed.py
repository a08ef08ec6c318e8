# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --resume"]
# before = "python train.py --stop 14"
# step = 16
# cause = "settings"
# ///
"""The scheduler is not restored. The first resumed step has the optimizer's saved rate, and then warm-up restarts."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stop", type=int, default=30)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
tokens = torch.randint(20, (30, 12, 8))
model = nn.Sequential(
    nn.Embedding(20, 16), nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), nn.Linear(16, 20)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 6, (6 / (step + 1)) ** 0.5))
start = 0
if args.resume:
    saved = torch.load("checkpoint.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["step"]
for batch in tokens[start : args.stop]:
    loss = F.cross_entropy(model(batch).mT, (batch + batch.amin(1, keepdim=True)) % 20)
    loss.backward()
    optimizer.step()
    scheduler.step()  # mistake
    optimizer.zero_grad()
if args.stop < len(tokens):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": args.stop}, "checkpoint.pt")
print(loss.item())
