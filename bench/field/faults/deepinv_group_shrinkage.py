# /// script
# dependencies = ["einops==0.8.2", "scipy==1.16.3", "tqdm==4.67.1"]
#
# [tool.field]
# batch = 2
# release = "deepinv==0.2.2"
# fixed = "deepinv==0.3.0"
# rule = "SG101"
# places = { "deepinv/optim/prior.py" = [660, 664, 665] }
# source = "https://github.com/deepinv/deepinv/commit/4bf6ae3937618c990d496bc76da37c56f60e01f5"
# ///
"""The proximal step of the L12 prior overwrites the norms that it has just taken, and their backward needs them."""

import sys
from unittest.mock import MagicMock

import torch
from torch.nn.utils import parameters_to_vector

# deepinv imports these for its data sets, plots and scores, and none is used here.
UNUSED = """h5py matplotlib matplotlib.animation matplotlib.pyplot matplotlib.ticker mpl_toolkits.axes_grid1 natsort PIL
requests torchmetrics.functional torchmetrics.functional.image torchvision torchvision.datasets.utils
torchvision.transforms torchvision.transforms.functional torchvision.utils wandb"""
sys.modules.update((name, MagicMock()) for name in UNUSED.split())

from deepinv.optim.prior import L12Prior  # noqa: E402

torch.manual_seed(0)
analysis, synthesis = torch.nn.Conv2d(1, 4, 3, padding=1), torch.nn.Conv2d(4, 1, 3, padding=1)
net = torch.nn.ModuleList([analysis, synthesis])
start = parameters_to_vector(net.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
prior = L12Prior(l2_axis=1)

for _ in range(10):
    clean = torch.nn.functional.interpolate(torch.randn(4, 1, 3, 3), size=12)
    noisy = clean + 0.3 * torch.randn_like(clean)
    loss = (synthesis(prior.prox(analysis(noisy), gamma=0.5)) - clean).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
