# /// script
# dependencies = ["dependencies==2.0.1", "setuptools==80.9.0", "unfoldNd==0.2.3"]
#
# [tool.field]
# batch = 1
# release = "brevitas==0.11.0"
# fixed = "brevitas==0.12.0"
# rule = "SG601"
# places = { "brevitas/core/scaling/runtime.py" = [93] }
# source = "https://github.com/Xilinx/brevitas/commit/abf4a402e925578a08cda8e857095ac9ab7b411c"
# tolerance = 1e-2
# ///
"""A power-of-two scale is the logarithm of a channel's largest weight, and the lower bound is applied only afterwards.
A channel that pruning has set to zero takes the logarithm of 0, and gets NaN gradients."""

import torch
from brevitas.nn import QuantLinear
from brevitas.quant import Int8WeightPerTensorFixedPoint

torch.Tensor.rename = lambda self, names: self  # named tensors are gone from torch

torch.manual_seed(0)
x = torch.randn(32, 6)
y = x[:, :2] - x[:, 2:4].tanh()
layer = QuantLinear(6, 8, bias=True, weight_quant=Int8WeightPerTensorFixedPoint, weight_scaling_per_output_channel=True)
model = torch.nn.Sequential(layer, torch.nn.Tanh(), torch.nn.Linear(8, 2))

weakest = layer.weight.norm(dim=1).argmin()
with torch.no_grad():
    layer.weight[weakest] = 0  # prune it, then fine-tune
start = layer.weight.detach().clone()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(10):
    loss = torch.nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {(layer.weight - start).norm().item():.6g}")
