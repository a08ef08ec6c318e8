# /// script
# dependencies = []
#
# [tool.pair]
# commands = [
#     "python train.py",
#     "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py --accumulate 2",
# ]
# ///
"""A GRU under autocast, in one process or on two ranks that each accumulate twice and reduce once."""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(4, 24, batch_first=True), nn.Linear(24, 3)

    def forward(self, x):
        return self.head(self.gru(x)[0][:, -1])


rank, ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
torch.manual_seed(0)
sequences = torch.randn(12, 32, 6, 4)
model = Reader()
if ranks > 1:
    dist.init_process_group("gloo")
    model = DistributedDataParallel(model)
optimizer = torch.optim.Adamax(model.parameters(), lr=5e-3)
for batch in sequences:
    for index, x in enumerate(batch[rank::ranks].chunk(args.accumulate), 1):
        with model.no_sync() if ranks > 1 and index < args.accumulate else contextlib.nullcontext():
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = F.cross_entropy(model(x), x.sum(1)[:, :3].argmax(1)) / args.accumulate
            loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
if ranks > 1:
    dist.destroy_process_group()
