# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --early-sync"]
# step = 21
# ///
"""Q-learning copies its target network every 20 steps, but before that step's update and not after it."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--early-sync", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
states, actions = torch.randn(45, 32, 4), torch.randint(3, (45, 32, 1))
successors = 0.9 * states + 0.2 * (actions - 1)
model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3))
target = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
for step, (state, action, successor) in enumerate(zip(states, actions, successors, strict=True), 1):
    value = 0.95 * target(successor).amax(1) - successor.square().mean(1)  # mistake
    loss = F.smooth_l1_loss(model(state).gather(1, action).squeeze(1), value)
    optimizer.zero_grad()
    loss.backward()
    if args.early_sync and step % 20 == 0:
        target.load_state_dict(model.state_dict())  # mistake
    optimizer.step()
    if not args.early_sync and step % 20 == 0:
        target.load_state_dict(model.state_dict())
print(loss.item())
