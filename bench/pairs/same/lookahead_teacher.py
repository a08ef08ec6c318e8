# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --wrap"]
# ///
"""Lookahead and a teacher that is a moving average, written out in the loop or by a wrapper and AveragedModel."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

parser = argparse.ArgumentParser()
parser.add_argument("--wrap", action="store_true")
args = parser.parse_args()


class Lookahead:
    def __init__(self, inner):
        self.inner, self.count = inner, 0
        self.slow = {weight: weight.detach().clone() for weight in inner.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 5 == 0:
            for fast, slow in self.slow.items():
                fast.copy_(slow.lerp_(fast, 0.4))


torch.manual_seed(0)
inputs, unlabelled = torch.randn(2, 32, 24, 10)
model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.RAdam(model.parameters(), lr=0.03)
if args.wrap:
    optimizer, teacher = Lookahead(optimizer), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    teacher.update_parameters(model)
else:
    anchor, teacher = copy.deepcopy(model), copy.deepcopy(model)
for step, (x, u) in enumerate(zip(inputs, unlabelled, strict=True), 1):
    loss = F.cross_entropy(model(x), x[:, :4].argmax(1)) + F.mse_loss(model(u), teacher(u).detach())
    model.zero_grad()
    loss.backward()
    optimizer.step()
    if args.wrap:
        teacher.update_parameters(model)
        continue
    for fast, slow, mean in zip(model.parameters(), anchor.parameters(), teacher.parameters(), strict=True):
        if step % 5 == 0:
            slow.data = 0.6 * slow.data + 0.4 * fast.data
            fast.data.copy_(slow.data)
        mean.data = 0.9 * mean.data + 0.1 * fast.data
print(loss.item())
