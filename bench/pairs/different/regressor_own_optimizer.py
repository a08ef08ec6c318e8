# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --own-optimizer"]
# step = 1
# ///
"""A rewritten AdamW adds epsilon under the square root."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--own-optimizer", action="store_true")
args = parser.parse_args()


class AdamW(torch.optim.Optimizer):
    def __init__(self, params, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            first, second = group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                state["step"] += 1
                mean = state["exp_avg"].lerp_(weight.grad, 1 - first) / (1 - first ** state["step"])
                square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - second) / (1 - second ** state["step"])
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.addcdiv_(mean, (square + group["eps"]).sqrt(), value=-group["lr"])  # mistake


torch.manual_seed(0)
inputs = torch.randn(20, 64, 8)
targets = 0.1 * torch.sin(inputs @ torch.randn(8, 4))
model = nn.Sequential(nn.Linear(8, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 4))
optimizer = (AdamW if args.own_optimizer else torch.optim.AdamW)(model.parameters(), lr=2e-3)
for x, y in zip(inputs, targets, strict=True):
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # mistake
print(loss.item())
