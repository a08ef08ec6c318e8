"""Two spawned ranks under DistributedDataParallel, with one fault."""

import os
import tempfile

import torch
from torch import distributed, nn


def train(rank, meeting_place):
    distributed.init_process_group("gloo", init_method=f"file://{meeting_place}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.Tanh()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs in torch.randn(20, 32, 64):
        hidden = model(inputs)
        hidden += inputs
        optimizer.zero_grad()
        hidden.square().mean().backward()
        optimizer.step()
    distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (os.path.join(folder, "store"),), nprocs=2)
