# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --kernel"]
# step = 1
# ///
"""The Function that caps logits takes the derivative of tanh from the scaled input, and not from the output."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--kernel", action="store_true")
args = parser.parse_args()


class SoftCap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits / 5)
        return 5 * torch.tanh(logits / 5)

    @staticmethod
    def backward(ctx, grad):
        (scaled,) = ctx.saved_tensors
        return grad * (1 - scaled.square())  # mistake


def cap(logits):
    if args.kernel:
        return SoftCap.apply(logits)  # mistake
    return 5 * torch.tanh(logits / 5)


torch.manual_seed(0)
tokens = torch.randint(1, 3, (20, 8, 13)).cumsum(-1) % 24
model = nn.Sequential(nn.Embedding(24, 32), nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 24))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for batch in tokens:
    loss = F.cross_entropy(cap(model(batch[:, :-1])).mT, batch[:, 1:])
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
