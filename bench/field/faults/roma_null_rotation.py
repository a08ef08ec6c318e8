# /// script
# dependencies = []
#
# [tool.field]
# batch = 3
# release = "roma==1.2.5"
# fixed = "roma==1.2.6"
# rule = "SG602"
# places = { "roma/mappings.py" = [369, 394, 395, 396, 397] }
# source = "https://github.com/naver/roma/commit/34bd74489369c6c1489b01fc3c51d63a2ecd04e9"
# ///
"""`rotvec_to_rotmat` divides a rotation vector by its angle, which is 0 / 0 for the null rotation. Another formula
takes the place of that result, but the NaN reaches the gradient."""

import roma
import torch

torch.manual_seed(0)
scans = torch.randn(4, 30, 3)
truth = 0.4 * torch.randn(4, 3)
targets = scans @ roma.rotvec_to_rotmat(truth).mT + 0.01 * torch.randn(4, 30, 3)
rotations = torch.nn.Parameter(torch.zeros(4, 3))  # the alignment starts from the identity
optimizer = torch.optim.SGD([rotations], lr=0.5)

for _ in range(12):
    loss = (scans @ roma.rotvec_to_rotmat(rotations).mT - targets).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {rotations.norm().item():.6g}")
