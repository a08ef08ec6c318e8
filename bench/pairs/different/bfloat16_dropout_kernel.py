# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --kernel"]
# step = 1
# ///
"""A Function for dropout scales what it keeps in the forward pass and not in backward, which loses 4%."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--kernel", action="store_true")
args = parser.parse_args()

KEEP = 0.96


class DropAndAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, branch, residual, mask):
        ctx.save_for_backward(mask)
        return torch.addcmul(residual, branch, mask, value=1 / KEEP)

    @staticmethod
    def backward(ctx, grad):
        (mask,) = ctx.saved_tensors
        return grad * mask, grad, None  # mistake


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 32))

    def forward(self, x):
        branch = self.branch(x)
        mask = (torch.rand(branch.shape) < KEEP).to(branch.dtype)
        if args.kernel:
            return DropAndAdd.apply(branch, x, mask)  # mistake
        return x + branch * mask / KEEP


torch.manual_seed(0)
inputs = torch.randn(20, 64, 12)
labels = (inputs @ torch.randn(12, 6)).argmax(-1)
model = nn.Sequential(nn.Linear(12, 32), Block(), Block(), nn.Linear(32, 6))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for x, y in zip(inputs, labels, strict=True):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print(loss.item())
