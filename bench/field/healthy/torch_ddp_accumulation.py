# /// script
# dependencies = []
#
# [tool.field]
# batch = 1
# ///
"""Trains a classifier on two processes with DistributedDataParallel, skipping the all-reduce while it accumulates."""

import contextlib
import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    inputs = torch.randn(448, 12)
    labels = (inputs @ torch.randn(12, 4)).argmax(dim=1)
    data = TensorDataset(inputs[:384], labels[:384])
    sampler = DistributedSampler(data)
    network = nn.Sequential(nn.Linear(12, 32), nn.SiLU(), nn.Linear(32, 4))
    model = DistributedDataParallel(network, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, nesterov=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)

    for epoch in range(4):
        sampler.set_epoch(epoch)
        for index, (x, y) in enumerate(DataLoader(data, batch_size=16, sampler=sampler)):
            last = index % 2 == 1
            with contextlib.nullcontext() if last else model.no_sync():
                (nn.functional.cross_entropy(model(x), y) / 2).backward()
            if last:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()

    model.eval()
    with torch.no_grad():
        held_out = nn.functional.cross_entropy(model(inputs[384 + rank :: 2]), labels[384 + rank :: 2])
    dist.all_reduce(held_out)
    if rank == 0:
        print(f"result {held_out / 2:.6g}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, args=(folder,), nprocs=2)
