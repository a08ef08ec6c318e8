# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py"]
# step = 1
# cause = "factor"
# ///
"""Two ranks reduce their gradients themselves, and take the sum for the mean."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

rank, ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
if ranks > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(12, 32, 10)
targets = torch.tanh(inputs @ torch.randn(10, 2))
model = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
for x, y in zip(inputs, targets, strict=True):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x[rank::ranks]), y[rank::ranks])
    loss.backward()
    if ranks > 1:
        for weight in model.parameters():
            dist.all_reduce(weight.grad)  # mistake
    optimizer.step()
print(loss.item())
if ranks > 1:
    dist.destroy_process_group()
