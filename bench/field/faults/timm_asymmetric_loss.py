# /// script
# dependencies = []
#
# [tool.field]
# batch = 4
# release = "timm==0.6.13"
# fixed = "timm==0.9.0"
# rule = "SG101"
# places = { "timm/loss/asymmetric_loss.py" = [77, 81, 88] }
# source = "https://github.com/huggingface/pytorch-image-models/commit/39190f5f448887190fe138f804fc8214dfe1a337"
# ///
"""The asymmetric loss for single labels smooths its one-hot targets in place, after a product has saved them."""

import sys
from unittest.mock import MagicMock

import torch

# Importing timm loads its model zoo, which needs torchvision. The loss needs neither.
sys.modules["timm.models"] = sys.modules["timm.layers"] = MagicMock()

from timm.loss import AsymmetricLossSingleLabel  # noqa: E402

torch.manual_seed(0)
features = torch.randn(64, 6)
labels = (features @ torch.randn(6, 4)).argmax(1)
model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
criterion = AsymmetricLossSingleLabel()

for _ in range(10):
    loss = criterion(model(features), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {loss.item():.6g} {moved.norm():.6g}")
