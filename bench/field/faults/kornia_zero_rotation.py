# /// script
# dependencies = ["kornia-rs==0.1.9"]
#
# [tool.field]
# batch = 2
# release = "kornia==0.8.1"
# fixed = "kornia==0.8.2"
# rule = "SG601"
# places = { "kornia/geometry/conversions.py" = [326] }
# source = "https://github.com/kornia/kornia/commit/45096032d9fbf3e1f55a6bf181a00d76d1f41061"
# ///
"""The conversion of an axis-angle vector takes the root of its squared length, also where a series then replaces the
result. A pose that starts at no rotation gets NaN gradients.
"""

import torch
from kornia.geometry.conversions import axis_angle_to_rotation_matrix

torch.manual_seed(0)
points = torch.randn(3, 40, 3)
scans = points @ axis_angle_to_rotation_matrix(0.4 * torch.randn(3, 3)).mT + torch.randn(3, 1, 3)
scans += 0.05 * torch.randn_like(scans)

rotation = torch.zeros(3, 3, requires_grad=True)
shift = torch.zeros(3, 1, 3, requires_grad=True)
optimizer = torch.optim.SGD([rotation, shift], lr=0.5)

for _ in range(12):
    aligned = points @ axis_angle_to_rotation_matrix(rotation).mT + shift
    loss = (aligned - scans).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {rotation.norm().item():.6g} {shift.norm().item():.6g}")
