# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py"]
# step = 1
# ///
"""Under DDP, BatchNorm takes its statistics from the half of the batch that each rank has."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, bias=False)
        self.norm = nn.BatchNorm2d(8)  # mistake
        self.head = nn.Linear(128, 4)

    def forward(self, images):
        x = self.conv(images)
        x = self.norm(x)  # mistake
        return self.head(F.max_pool2d(x.relu(), 2).flatten(1))


rank, ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
torch.manual_seed(0)
labels = torch.randint(4, (12, 16))
images = torch.randn(4, 3, 10, 10)[labels] + torch.randn(12, 16, 3, 10, 10)
model = Classifier()
if ranks > 1:
    dist.init_process_group("gloo")
    model = DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=1e-4)
for x, y in zip(images, labels, strict=True):
    loss = F.cross_entropy(model(x.chunk(ranks)[rank]), y.chunk(ranks)[rank])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
if ranks > 1:
    dist.destroy_process_group()
