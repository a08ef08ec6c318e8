# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --resume"]
# before = "python train.py --epochs 2"
# step = 17
# cause = "data"
# ///
"""The loader's generator is not in the checkpoint, so the resumed run repeats the order of the first epoch."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(256, 10)
data = TensorDataset(inputs, (inputs[:, :3] + inputs[:, 3:6].square()).argmax(1))
loader = DataLoader(data, 32, shuffle=True, generator=torch.Generator().manual_seed(1))
model = nn.Sequential(nn.Linear(10, 40), nn.ReLU(), nn.Linear(40, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
start = 0
if args.resume:
    saved = torch.load("checkpoint.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["epoch"]
for _ in range(start, args.epochs):
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
if args.epochs < 4:
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": args.epochs}
    torch.save(state, "checkpoint.pt")
print(loss.item())
