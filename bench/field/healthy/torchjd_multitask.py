# /// script
# dependencies = ["qpsolvers==4.13.0", "quadprog==0.1.14", "torchjd==0.18.0"]
#
# [tool.field]
# batch = 2
# ///
"""Trains a shared trunk with a regression head and a classification head by Jacobian descent with UPGrad."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchjd.aggregation import UPGrad
from torchjd.autojac import jac_to_grad, mtl_backward

torch.manual_seed(0)
inputs = torch.randn(320, 10)
amounts = torch.tanh(inputs @ torch.randn(10, 1) / 2)
labels = (inputs @ torch.randn(10, 3)).argmax(dim=1)
loader = DataLoader(TensorDataset(inputs[:256], amounts[:256], labels[:256]), batch_size=32, shuffle=True)

trunk = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 16), nn.ReLU())
regressor, classifier = nn.Linear(16, 1), nn.Linear(16, 3)
optimizer = torch.optim.Adam([*trunk.parameters(), *regressor.parameters(), *classifier.parameters()], lr=1e-2)
aggregator = UPGrad()


def task_losses(features, amount, label):
    return [
        nn.functional.mse_loss(regressor(features), amount),
        nn.functional.cross_entropy(classifier(features), label),
    ]


for _ in range(3):
    for x, amount, label in loader:
        features = trunk(x)
        mtl_backward(task_losses(features, amount, label), features=features)
        jac_to_grad(trunk.parameters(), aggregator)
        optimizer.step()
        optimizer.zero_grad()

with torch.no_grad():
    first, second = task_losses(trunk(inputs[256:]), amounts[256:], labels[256:])
print(f"result {first:.6g} {second:.6g}")
