# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --fuse"]
# step = 1
# ///
"""A fused GRU adds both biases ahead of the loop, which takes a third of one of them out from under the reset gate."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--fuse", action="store_true")
args = parser.parse_args()


class Fused(nn.GRUCell):
    def forward(self, x, state):
        reset, update, new = F.linear(x, self.weight_ih, self.bias_ih + self.bias_hh).chunk(3, 1)  # mistake
        kept = F.linear(state, self.weight_hh).chunk(3, 1)  # mistake
        candidate = (new + (reset + kept[0]).sigmoid() * kept[2]).tanh()  # mistake
        return candidate + (update + kept[1]).sigmoid() * (state - candidate)


torch.manual_seed(0)
series = torch.randn(20, 24, 6, 5)
cell, head = (Fused if args.fuse else nn.GRUCell)(5, 32), nn.Linear(32, 5)
nn.init.zeros_(cell.bias_ih)
nn.init.zeros_(cell.bias_hh)
optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], lr=0.1, momentum=0.9)
for batch in series:
    state = torch.zeros(24, 32)
    with torch.autocast("cpu", torch.bfloat16):
        for x in batch.unbind(1):
            state = cell(x, state).float()  # mistake
        loss = F.mse_loss(head(state), batch.mean(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
