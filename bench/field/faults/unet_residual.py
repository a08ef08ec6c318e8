# /// script
# dependencies = []
#
# [tool.field]
# batch = 1
# release = "unet==0.7.8"
# fixed = "unet==0.7.9"
# rule = "SG101"
# places = { "unet/encoding.py" = [146], "unet/decoding.py" = [136] }
# source = "https://github.com/fepegar/unet/commit/caace5c8a2492cddd162a132dc9509f983fb46e3"
# ///
"""The residual blocks add their shortcut in place to the output of a ReLU, which that ReLU has saved."""

import torch
from torch.nn.utils import parameters_to_vector
from unet import UNet2D

torch.manual_seed(0)
net = UNet2D(in_channels=1, out_classes=2, num_encoding_blocks=3, out_channels_first_layer=4, residual=True, padding=1)
start = parameters_to_vector(net.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)

for _ in range(8):
    shapes = torch.nn.functional.interpolate(torch.randn(2, 1, 4, 4), size=16, mode="bilinear")
    images = shapes + 0.2 * torch.randn_like(shapes)
    loss = torch.nn.functional.cross_entropy(net(images), (shapes[:, 0] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
