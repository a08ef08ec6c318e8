# /// script
# dependencies = ["scipy==1.16.3"]
#
# [tool.field]
# batch = 1
# release = "e3nn==0.2.3"
# fixed = "e3nn==0.2.4"
# rule = "SG701"
# places = { "e3nn/nn/gate.py" = [38, 66] }
# source = "https://github.com/e3nn/e3nn/commit/386de67505b88808c073821d873b7f73f33c2086"
# ///
"""The scalar activation keeps its functions in a plain list, each inside a closure, so the slope of a PReLU is not
among the model's parameters and is never trained.
"""

import torch

torch.serialization.add_safe_globals([slice])  # e3nn loads a table of constants that holds slices

from e3nn.nn import Activation  # noqa: E402

torch.manual_seed(0)
prelu = torch.nn.PReLU()
net = torch.nn.Sequential(torch.nn.Linear(4, 8), Activation("8x0e", [prelu]), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

for _ in range(15):
    distances = torch.randn(32, 4)
    energy = distances.abs().sum(1, keepdim=True) - 3
    loss = (net(distances) - energy).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {prelu.weight.item():.6g}")
