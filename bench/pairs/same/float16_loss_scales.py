# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --dynamic"]
# ///
"""A tagger in float16 with clipping, under a fixed loss scale or a GradScaler whose scale grows."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--dynamic", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
tokens = torch.randint(40, (30, 16, 12))
embed = nn.Embedding(40, 16)
body = nn.Sequential(nn.Conv1d(16, 24, 3, padding=1), nn.ReLU(), nn.Conv1d(24, 5, 3, padding=1))
model = nn.ModuleList([embed, body])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=6, enabled=args.dynamic)
for batch in tokens:
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(body(embed(batch).mT), batch.roll(1, 1) % 5)
    optimizer.zero_grad()
    if args.dynamic:
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
    else:
        (loss * 1000).backward()
        for weight in model.parameters():
            weight.grad /= 1000
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    scaler.step(optimizer)
    scaler.update()
print(loss.item())
