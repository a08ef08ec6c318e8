# /// script
# dependencies = ["setuptools==80.9.0"]
#
# [tool.field]
# batch = 1
# release = "torchmetrics==0.10.1"
# fixed = "torchmetrics==0.10.2"
# rule = "SG101"
# places = { "torchmetrics/functional/pairwise/cosine.py" = [36, 37, 38, 39] }
# source = "https://github.com/Lightning-AI/torchmetrics/commit/169ec1e4e1773f4c993ef27356bbf06d4cab08da"
# ///
"""The pairwise cosine similarity divides both inputs in place by their norms, whose backward needs the old values."""

import torch
from torch.nn.utils import parameters_to_vector
from torchmetrics.functional import pairwise_cosine_similarity

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(10, 16), torch.nn.ReLU(), torch.nn.Linear(16, 6))
start = parameters_to_vector(net.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

for _ in range(10):
    items = torch.randn(12, 10)
    first, second = (net(items + 0.3 * torch.randn_like(items)) for _ in range(2))
    similarity = pairwise_cosine_similarity(first, second)
    loss = torch.nn.functional.cross_entropy(similarity / 0.2, torch.arange(12))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
