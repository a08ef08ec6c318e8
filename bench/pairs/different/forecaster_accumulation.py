# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --accumulate 2"]
# step = 1
# ///
"""The gradient is clipped after every micro-batch, and not once before the update."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()

torch.manual_seed(0)
series = torch.randn(20, 16, 13, 1).cumsum(2)
rnn, head = nn.RNN(1, 24, batch_first=True), nn.Linear(24, 1)
weights = [*rnn.parameters(), *head.parameters()]
optimizer = torch.optim.SGD(weights, lr=0.05, momentum=0.8)
for batch in series:
    for x in batch.chunk(args.accumulate):
        loss = F.mse_loss(head(rnn(x[:, :-1])[0]), x[:, 1:]) / args.accumulate
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)  # mistake
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
