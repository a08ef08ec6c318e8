# /// script
# dependencies = []
#
# [tool.field]
# batch = 2
# ///
"""Meta-learns an initialization for sine regression with second-order MAML, vectorized over tasks with torch.func."""

import torch
from torch import nn
from torch.func import functional_call, grad, vmap


def tasks(count):
    x = 6 * torch.rand(count, 20, 1) - 3
    y = (0.5 + torch.rand(count, 1, 1)) * torch.sin(x + 3.14 * torch.rand(count, 1, 1))
    return x[:, :10], y[:, :10], x[:, 10:], y[:, 10:]


def task_loss(weights, x, y):
    return (functional_call(model, weights, (x,)) - y).square().mean()


def adapted_loss(support_x, support_y, query_x, query_y):
    weights = dict(model.named_parameters())
    for _ in range(2):
        gradients = grad(task_loss)(weights, support_x, support_y)
        weights = {name: weight - 0.02 * gradients[name] for name, weight in weights.items()}
    return task_loss(weights, query_x, query_y)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
for _ in range(25):
    optimizer.zero_grad()
    vmap(adapted_loss)(*tasks(8)).mean().backward()
    optimizer.step()
print(f"result {vmap(adapted_loss)(*tasks(32)).mean().item():.6g}")
