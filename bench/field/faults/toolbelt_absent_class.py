# /// script
# dependencies = []
#
# [tool.field]
# batch = 4
# release = "pytorch-toolbelt==0.2.1"
# fixed = "pytorch-toolbelt==0.3.0"
# rule = "SG602"
# places = { "pytorch_toolbelt/losses/dice.py" = [97, 106, 107] }
# source = "https://github.com/BloodAxe/pytorch-toolbelt/commit/3bd9e2ce950c1d6d0733bf6851532d8af7959823"
# ///
"""The logarithmic Dice loss is infinite for a class that a batch lacks. The mask that should drop that class turns it
into NaN."""

import torch
from pytorch_toolbelt.losses import DiceLoss

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(1, 8, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(8, 3, 1))
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
criterion = DiceLoss("multiclass", log_loss=True)

for _ in range(12):
    images = torch.nn.functional.interpolate(torch.randn(2, 1, 3, 3), size=12)
    labels = torch.bucketize(images[:, 0], torch.tensor([0.0, 1.5]))  # the brightest class is rare
    loss = criterion(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {loss.item():.6g} {moved.norm():.6g}")
