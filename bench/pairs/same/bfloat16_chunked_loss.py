# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --chunks 4"]
# ///
"""A model of n-grams with bfloat16 weights, whose logits are computed at once or in checkpointed chunks."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--chunks", type=int, default=1)
args = parser.parse_args()

torch.manual_seed(0)
grams = (torch.randint(200, (30, 128, 1)) + torch.randint(1, 3, (30, 128, 4)).cumsum(-1)) % 200
body = nn.Sequential(nn.Embedding(200, 16), nn.Flatten(), nn.Linear(48, 48), nn.Tanh())
head = nn.Linear(48, 200)
model = nn.Sequential(body, head).to(torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def summed_loss(hidden, targets):
    return F.cross_entropy(head(hidden).float(), targets, reduction="sum")


for batch in grams:
    hidden, targets = body(batch[:, :3]), batch[:, 3]
    if args.chunks == 1:
        total = summed_loss(hidden, targets)
    else:
        chunks = zip(hidden.chunk(args.chunks), targets.chunk(args.chunks), strict=True)
        total = sum(checkpoint(summed_loss, *chunk, use_reentrant=False) for chunk in chunks)
    optimizer.zero_grad()
    (total / len(batch)).backward()
    optimizer.step()
print(total.item() / len(batch))
