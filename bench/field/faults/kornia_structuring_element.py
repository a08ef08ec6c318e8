# /// script
# dependencies = []
#
# [tool.field]
# batch = 1
# release = "kornia==0.5.4"
# fixed = "kornia==0.5.5"
# rule = "SG401"
# places = { "kornia/morphology/morphology.py" = [74, 75, 151, 152] }
# source = "https://github.com/kornia/kornia/commit/50469366bef11c91a62f96e26ffd7e44899f4459"
# ///
"""Dilation and erosion write their mask into the caller's structuring element, so it cannot be a trained weight."""

import torch
from kornia.morphology import dilation, erosion

torch.manual_seed(0)
cross = torch.tensor([[0.0, 1.0, 0.0], [1.0, 1.0, 1.0], [0.0, 1.0, 0.0]])
element = torch.nn.Parameter(0.1 * torch.randn(3, 3))
start = element.detach().clone()
optimizer = torch.optim.SGD([element], lr=0.5)

for _ in range(10):
    clean = torch.nn.functional.interpolate(torch.rand(4, 1, 4, 4), size=16, mode="bilinear")
    peppered = clean * (torch.rand_like(clean) > 0.1)
    closed = erosion(dilation(peppered, cross, element), cross, element)
    loss = (closed - clean).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {(element - start).norm().item():.6g}")
