# /// script
# dependencies = []
#
# [tool.pair]
# commands = [
#     "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py",
#     "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py --accumulate",
# ]
# ///
"""Two ranks with ZeroRedundancyOptimizer, on whole batches or on uneven micro-batches with bucket views."""

import argparse
import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", action="store_true")
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(15, 2, 20, 10)[:, dist.get_rank()]
targets = torch.sin(inputs @ torch.randn(10, 3) / 2)
network = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 3))
model = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=args.accumulate)
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
sizes = [8, 7, 5] if args.accumulate else [20]
for batch, target in zip(inputs, targets, strict=True):
    for index, (x, y) in enumerate(zip(batch.split(sizes), target.split(sizes), strict=True), 1):
        with contextlib.nullcontext() if index == len(sizes) else model.no_sync():
            loss = F.huber_loss(model(x), y, reduction="sum") / target.numel()
            loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
dist.destroy_process_group()
