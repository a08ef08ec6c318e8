# /// script
# dependencies = []
#
# [tool.field]
# batch = 2
# release = "pytorch-msssim==0.1.5"
# fixed = "pytorch-msssim==0.2.0"
# rule = "SG602"
# places = { "pytorch_msssim/ssim.py" = [191, 199, 200] }
# source = "https://github.com/VainF/pytorch-msssim/commit/0180eae9026db5216c779f7ff2d4524f6a8477bd"
# ///
"""MS-SSIM raises the similarity at each scale to a fractional power. It is negative while the output is anticorrelated
with the target, as an untrained network's can be, and the power is then NaN.
"""

import torch
from pytorch_msssim import ms_ssim
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3, padding=1), torch.nn.Tanh(), torch.nn.Conv2d(4, 1, 1))
start = parameters_to_vector(net.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.02)
two_scales = torch.tensor([0.4, 0.6])

for _ in range(12):
    clean = torch.nn.functional.interpolate(torch.rand(1, 1, 22, 22), size=176, mode="bilinear")
    restored = net(clean + 0.05 * torch.randn_like(clean) - 0.5) + 0.5
    similarity = ms_ssim(restored, clean, data_range=1, weights=two_scales)
    loss = 0.5 * (1 - similarity) + 5 * (restored - clean).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
