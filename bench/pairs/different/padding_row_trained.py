# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --functional"]
# step = 15
# ///
"""A functional lookup drops `padding_idx`, so one row of 200 trains. Only the epoch's last batch has any padding."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--functional", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
tokens = torch.randint(1, 200, (15, 16, 10))
tokens[-1, -3:, 7:] = 0
embed = nn.Embedding(200, 12, padding_idx=0)
body = nn.Sequential(nn.Conv1d(12, 16, 3), nn.GELU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 3))
optimizer = torch.optim.AdamW([*embed.parameters(), *body.parameters()], lr=3e-3)
for _ in range(2):
    for batch in tokens:
        x = F.embedding(batch, embed.weight) if args.functional else embed(batch)  # mistake
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(body(x.mT), batch[:, 2] % 3)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(loss.item())
