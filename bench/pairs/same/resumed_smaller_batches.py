# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --resume --accumulate 2"]
# before = "python train.py --stop 12"
# ///
"""A convolutional forecaster, unbroken or resumed from its checkpoint with half the batch and accumulation."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stop", type=int, default=30)
parser.add_argument("--resume", action="store_true")
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()

torch.manual_seed(0)
waves = torch.sin(torch.rand(30, 16, 1, 1) * torch.arange(25) + 6 * torch.rand(30, 16, 1, 1))
model = nn.Sequential(nn.Conv1d(1, 8, 5), nn.ELU(), nn.Conv1d(8, 8, 5, 2), nn.ELU(), nn.Flatten(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
if args.resume:
    for name, state in torch.load("checkpoint.pt").items():
        parts[name].load_state_dict(state)
for batch in waves[scheduler.last_epoch : args.stop]:
    for wave in batch.chunk(args.accumulate):
        loss = F.mse_loss(model(wave[..., :-1]), wave[..., -1]) / args.accumulate
        loss.backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
if args.stop < len(waves):
    torch.save({name: part.state_dict() for name, part in parts.items()}, "checkpoint.pt")
print(loss.item())
