# /// script
# dependencies = ["orjson==3.11.3", "tensordict==0.7.0"]
#
# [tool.field]
# batch = 3
# release = "torchrl==0.6.0"
# fixed = "torchrl==0.7.0"
# rule = "SG101"
# places."torchrl/modules/tensordict_module/common.py" = [84, 86, 88]
# places."torchrl/data/tensor_specs.py" = [2208, 2212, 2213, 2217, 2218]
# source = "https://github.com/pytorch/rl/commit/2f8c118e3da4fcf484c6c8b85d26d55ffd518615"
# ///
"""A module with `safe=True` projects an action that is out of bounds, and writes the projection over the action, which
the backward needs."""

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import Actor

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2), nn.Tanh())
actor = Actor(network, spec=Bounded(-0.4, 0.4, (2,)), safe=True)
start = nn.utils.parameters_to_vector(network.parameters()).detach()
optimizer = torch.optim.SGD(actor.parameters(), lr=0.2)

for _ in range(12):
    observation = torch.randn(32, 4)
    action = actor(TensorDict({"observation": observation}, [32]))["action"]
    loss = (observation[:, :2] + action).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = nn.utils.parameters_to_vector(network.parameters()).detach() - start
print(f"result {loss.item():.6g} {moved.norm():.6g}")
