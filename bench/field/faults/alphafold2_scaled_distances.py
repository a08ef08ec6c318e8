# /// script
# dependencies = ["einops==0.8.2"]
#
# [tool.field]
# batch = 4
# release = "alphafold2-pytorch==0.0.35"
# fixed = "alphafold2-pytorch==0.0.36"
# rule = "SG101"
# places = { "alphafold2_pytorch/utils.py" = [340, 344] }
# source = "https://github.com/lucidrains/alphafold2/commit/8d5e94878a0f6b834597aa7ae352096b44b1d7b7"
# ///
"""Multidimensional scaling fills in the zeros of the distances that `cdist` has returned, and its backward needs the
distances as they were."""

import sys
from unittest.mock import MagicMock

import torch
from torch.nn.utils import parameters_to_vector

# The package imports these for its structure files and its refinement, and none is used here.
UNUSED = "mdtraj se3_transformer_pytorch se3_transformer_pytorch.utils"
sys.modules.update((name, MagicMock()) for name in UNUSED.split())

from alphafold2_pytorch.utils import MDScaling  # noqa: E402

torch.manual_seed(0)
residues = torch.randn(1, 10, 6)
backbone = torch.randn(1, 10, 3).cumsum(1)
net = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1), torch.nn.Softplus())
start = parameters_to_vector(net.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.02)

for _ in range(10):
    distances = net(residues[:, :, None] * residues[:, None]).squeeze(-1) * (1 - torch.eye(10))
    coordinates, _ = MDScaling(distances, iters=4, tol=-1e9, fix_mirror=False, verbose=0)
    loss = (torch.pdist(coordinates[0].T) - torch.pdist(backbone[0])).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
