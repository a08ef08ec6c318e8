# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --grouped"]
# step = 2
# ///
"""Float32 masters are copied back to the bfloat16 model for the first group alone, so its biases never change."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--grouped", action="store_true")
args = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(30, 48, 12).to(torch.bfloat16)
labels = inputs[..., :4].argmax(-1)
model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4)).to(torch.bfloat16)
working = {weight.detach().float().clone().requires_grad_(): weight for weight in model.parameters()}
matrices, biases = ([master for master in working if master.ndim == ndim] for ndim in (2, 1))
optimizer = torch.optim.AdamW([{"params": matrices}, {"params": biases, "weight_decay": 0.0}], lr=3e-3)
for x, y in zip(inputs, labels, strict=True):
    loss = F.cross_entropy(model(x).float(), y)  # mistake
    model.zero_grad()
    loss.backward()
    for master, weight in working.items():
        master.grad = weight.grad.float()
    optimizer.step()
    for master in optimizer.param_groups[0]["params"] if args.grouped else working:  # mistake
        working[master].data.copy_(master.data)  # mistake
print(loss.item())
