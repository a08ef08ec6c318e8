# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --half"]
# step = 1
# ///
"""An L1 term is added to the gradient of a norm while that is still scaled, so GradScaler divides it away."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--half", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
labels = torch.randint(5, (20, 24))
signals = torch.randn(5, 3, 16)[labels] + torch.randn(20, 24, 3, 16)
norm = nn.BatchNorm1d(12)
model = nn.Sequential(nn.Conv1d(3, 12, 5, bias=False), norm, nn.SiLU(), nn.Flatten(), nn.Linear(144, 5))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=args.half)
for x, y in zip(signals, labels, strict=True):
    with torch.autocast("cpu", torch.float16, enabled=args.half):
        loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    norm.weight.grad.add_(norm.weight.detach().sign(), alpha=2e-3)  # mistake
    scaler.step(optimizer)  # mistake
    scaler.update()
print(loss.item())
