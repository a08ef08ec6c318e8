# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py"]
# ///
"""Embeddings of users and items, in one process or on two ranks that share each batch."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(60, 12), nn.Embedding(90, 12)
        self.score = nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, users, items):
        return self.score(torch.cat([self.users(users), self.items(items)], 1)).squeeze(1)


rank, ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
torch.manual_seed(0)
users, items = torch.randint(60, (384,)), torch.randint(90, (384,))
data = TensorDataset(users, items, (torch.randn(60, 3)[users] * torch.randn(90, 3)[items]).sum(1))
model = Recommender()
if ranks > 1:
    dist.init_process_group("gloo")
    model = DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
sampler = DistributedSampler(data, ranks, rank)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for user, item, rating in DataLoader(data, 32 // ranks, sampler=sampler):
        optimizer.zero_grad()
        loss = F.smooth_l1_loss(model(user, item), rating)
        loss.backward()
        optimizer.step()
print(loss.item())
if ranks > 1:
    dist.destroy_process_group()
