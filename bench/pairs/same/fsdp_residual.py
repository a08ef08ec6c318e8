# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py"]
# ///
"""Residual blocks with clipping, in one process or sharded over two ranks by fully_shard."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(24), nn.Linear(24, 47), nn.Linear(47, 24)

    def forward(self, x):
        return x + self.down(F.silu(self.up(self.norm(x))))


rank, ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
torch.manual_seed(0)
inputs = torch.randn(12, 32, 10)
targets = torch.cos(inputs @ torch.randn(10, 3) / 3)
model = nn.Sequential(nn.Linear(10, 24), Block(), Block(), nn.Linear(24, 3))
if ranks > 1:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (ranks,))
    for part in (model[1], model[2], model):
        fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for x, y in zip(inputs, targets, strict=True):
    loss = F.mse_loss(model(x.chunk(ranks)[rank]), y.chunk(ranks)[rank])
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.8)
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
if ranks > 1:
    dist.destroy_process_group()
