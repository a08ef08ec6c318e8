# /// script
# dependencies = ["pyDeprecate==0.3.2", "setuptools==80.9.0"]
#
# [tool.field]
# batch = 2
# release = "torchmetrics==0.7.2"
# fixed = "torchmetrics==0.7.3"
# rule = "SG861"
# places = { "torchmetrics/metric.py" = [263] }
# source = "https://github.com/Lightning-AI/torchmetrics/commit/8c052e76eca605cac74ef53c12c6b75667f8088a"
# ///
"""A metric's `update` records gradients, so its running sums hold the graph of every batch that it has seen."""

import torch
from torch.nn.utils import parameters_to_vector
from torchmetrics import MeanAbsoluteError

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
start = parameters_to_vector(net.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
error = MeanAbsoluteError()

for _ in range(15):
    x = torch.randn(16, 6)
    y = x[:, :2].sum(1, keepdim=True).sin()
    prediction = net(x)
    loss = torch.nn.functional.mse_loss(prediction, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    error.update(prediction, y)

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
with_graph = sum(state.grad_fn is not None for state in (error.sum_abs_error, error.total))
print(f"result {error.compute().item():.6g} {with_graph}")
