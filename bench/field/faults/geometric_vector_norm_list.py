# /// script
# dependencies = ["torch-geometric==2.3.1"]
#
# [tool.field]
# batch = 4
# release = "geometric-vector-perceptron==0.0.7"
# fixed = "geometric-vector-perceptron==0.0.8"
# rule = "SG701"
# places = { "geometric_vector_perceptron/geometric_vector_perceptron.py" = [121, 122] }
# source = "https://github.com/lucidrains/geometric-vector-perceptron/commit/6c56dfb001cfc634e0180506e3ef5e992b74b8c6"
# ///
"""The message-passing layer keeps its two layer norms in a plain list, so their scales and shifts are never trained."""

import torch
from geometric_vector_perceptron import GVP_MPNN
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
layer = GVP_MPNN(4, 2, 4, 2, 1, 1, 1, 1, dropout=0.0)
for name in ("check_input", "collect", "user_args"):  # the package calls these by the names that PyG had before 2.3
    setattr(layer, f"__{name}__", getattr(layer, f"_{name}"))

weights = list(layer.parameters())
start = parameters_to_vector(weights).detach()
optimizer = torch.optim.SGD(weights, lr=0.1)
nodes, edges = torch.randn(12, 10), torch.randn(24, 4)
ring = torch.arange(12)
neighbours = torch.stack([ring.repeat(2), torch.cat([ring.roll(1), ring.roll(-1)])])
target = 1 + 0.5 * nodes[:, 6:]

for _ in range(12):
    loss = (layer(nodes, neighbours, edges)[:, :4] - target).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(weights) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
