# /// script
# dependencies = [
#     "gpytorch==1.9.1",
#     "linear-operator==0.3.0",
#     "multipledispatch==1.0.0",
#     "pyro-ppl==1.9.2",
#     "scikit-learn==1.9.1",
#     "scipy==1.17.1",
# ]
#
# [tool.field]
# batch = 3
# release = "botorch==0.8.1"
# fixed = "botorch==0.8.2"
# rule = "SG201"
# places = { "botorch/models/transforms/input.py" = [371, 372, 404, 462, 463, 572, 573, 574] }
# source = "https://github.com/pytorch/botorch/commit/de3115409118a47e93c9ba79b3855c4a8a9760cb"
# ///
"""`Normalize` keeps the bounds of its last training batch with their graph. If a layer with weights comes before it,
a later search for the best input runs backward through that spent graph.
"""

import torch
from botorch.models.transforms.input import Normalize

torch.manual_seed(0)
features = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh())
head = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
surrogate = torch.nn.Sequential(features, Normalize(d=4), head)
optimizer = torch.optim.Adam(surrogate.parameters(), lr=0.03)
x = 2 * torch.rand(32, 2) - 1
y = -(x - 0.3).square().sum(1, keepdim=True)

for _ in range(15):
    loss = (surrogate(x) - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

surrogate.eval()
candidates = x[:4].clone().requires_grad_()
search = torch.optim.SGD([candidates], lr=0.05)

for _ in range(10):
    cost = -surrogate(candidates).sum()
    search.zero_grad()
    cost.backward()
    search.step()

print(f"result {loss.item():.6g} {cost.item():.6g} {(candidates - x[:4]).norm().item():.6g}")
