# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --defaults"]
# step = 32
# cause = "settings"
# ///
"""A body joins the optimizer at step 31 with the default second beta, not 0.95, which shows from its second update."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--defaults", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(45, 32, 10)
body = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU()).requires_grad_(False)
head = nn.Linear(32, 4)
optimizer = torch.optim.AdamW([{"params": head.parameters(), "betas": (0.9, 0.95)}], lr=5e-3)
for step, x in enumerate(inputs):
    if step == 30:
        group = {"params": body.requires_grad_().parameters(), "lr": 1e-3}
        if not args.defaults:
            group = optimizer.param_groups[0] | group
        optimizer.add_param_group(group)  # mistake
    loss = F.cross_entropy(head(body(x)), x[:, :4].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # mistake
print(loss.item())
