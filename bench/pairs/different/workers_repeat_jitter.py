# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --workers"]
# step = 2
# cause = "data"
# ///
"""Each worker has a copy of the numpy generator, so every second batch repeats the faint jitter of the last."""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--workers", action="store_true")
args = parser.parse_args()


class Jittered(Dataset):
    def __init__(self):
        self.points = torch.randn(320, 8)
        self.generator = np.random.default_rng(0)  # mistake

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        jitter = torch.tensor(self.generator.normal(0, 0.02, 8), dtype=self.points.dtype)  # mistake
        return self.points[index] + jitter, self.points[index, :3].argmax()


torch.manual_seed(0)
workers = {"num_workers": 2, "multiprocessing_context": "fork"} if args.workers else {}
loader = DataLoader(Jittered(), 16, shuffle=True, **workers)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
for x, y in loader:
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
