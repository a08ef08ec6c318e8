# /// script
# dependencies = ["scipy==1.16.3"]
#
# [tool.field]
# batch = 3
# release = "geoopt==0.1.1"
# fixed = "geoopt==0.1.2"
# rule = "SG602"
# places = { "geoopt/manifolds/sphere.py" = [151, 152, 155] }
# source = "https://github.com/geoopt/geoopt/commit/2b003204eb198668fc963ace5d45c5aa45f3e68b"
# ///
"""The sphere's `logmap` divides a tangent vector by its length, which is 0 / 0 from a point to itself. The test that
should catch this never does, since the distance is clamped away from zero.
"""

import sys
from unittest.mock import MagicMock

import torch
from torch.nn.utils import parameters_to_vector

# Not used here, and it scripts functions that torch has removed.
sys.modules["geoopt.linalg.batch_linalg"] = MagicMock()

import geoopt  # noqa: E402

torch.manual_seed(0)
sphere = geoopt.Sphere()
net = torch.nn.Linear(6, 4)
start = parameters_to_vector(net.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.2)
labels = torch.arange(12) % 3
centres = 2 * torch.randn(3, 6)
same = (labels[:, None] == labels).float()

for _ in range(12):
    points = sphere.projx(net(centres[labels] + torch.randn(12, 6)))
    tangents = sphere.logmap(points[:, None], points[None])
    squared = tangents.square().sum(-1)
    loss = (same * squared + (1 - same) * (-squared).exp()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
