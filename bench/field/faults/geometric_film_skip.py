# /// script
# dependencies = ["scipy==1.17.1"]
#
# [tool.field]
# batch = 4
# release = "torch-geometric==2.0.2"
# fixed = "torch-geometric==2.0.3"
# rule = "SG101"
# places = { "torch_geometric/nn/conv/film_conv.py" = [111, 116, 125, 131] }
# source = "https://github.com/pyg-team/pytorch_geometric/commit/176e61d8b212aee4d4172200ee4dd97fddfc361b"
# ///
"""`FiLMConv` adds the messages in place to the output of its activation, which that activation has saved."""

import os
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

os.environ["PYTORCH_JIT"] = "0"  # TorchScript cannot compile the stand-ins below

import torch


def scatter(values, index, dim, dim_size, reduce):
    assert reduce == "mean"
    total = values.new_zeros(dim_size, values.shape[1]).index_add(dim, index, values)
    return total / index.bincount(minlength=dim_size).clamp(min=1)[:, None]


# The extensions have to be compiled, and one function of them is needed. The rest serves data sets and other layers.
UNUSED = """pandas pyparsing requests six six.moves sklearn sklearn.linear_model sklearn.metrics
torch._six torch_sparse.matmul tqdm"""
sys.modules.update((name, MagicMock(__spec__=ModuleSpec(name, None))) for name in UNUSED.split())
sys.modules["torch_scatter"] = MagicMock(scatter=scatter)
sys.modules["torch_sparse"] = MagicMock(SparseTensor=type("SparseTensor", (), {}))

from torch_geometric.nn.conv import FiLMConv  # noqa: E402

torch.manual_seed(0)
features, edges = torch.randn(40, 4), torch.randint(40, (2, 160))
labels = (features[:, 0] + torch.zeros(40).index_add(0, edges[1], features[edges[0], 1]) > 0).long()
conv, head = FiLMConv(4, 8), torch.nn.Linear(8, 2)
model = torch.nn.ModuleList([conv, head])
with torch.no_grad():  # the same start under both releases
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.normal_(std=0.3)
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

for _ in range(10):
    loss = torch.nn.functional.cross_entropy(head(conv(features, edges)), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {loss.item():.6g} {moved.norm():.6g}")
