# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py"]
# step = 11
# ///
"""The weight of a penalty is raised in the branch that logs, which only rank 0 takes, so rank 1 keeps the old one."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

rank, ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
torch.manual_seed(0)
inputs = torch.randn(18, 32, 4) @ torch.randn(4, 12) / 2


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(12, 24), nn.Linear(24, 12)

    def forward(self, x):
        code = self.encode(x).relu()
        return self.decode(code), code


model = Autoencoder()
if ranks > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
sparsity = 0.05
for step, batch in enumerate(inputs, 1):
    x = batch[rank::ranks]
    decoded, code = model(x)
    loss = F.mse_loss(decoded, x) + sparsity * code.mean()  # mistake
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 10 == 0:  # mistake
        sparsity *= 1.5  # mistake
        print(step, loss.item(), sparsity)
if ranks > 1:
    dist.destroy_process_group()
