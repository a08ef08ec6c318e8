# /// script
# dependencies = ["einops==0.8.2"]
#
# [tool.field]
# batch = 1
# release = "se3-transformer-pytorch==0.0.22"
# fixed = "se3-transformer-pytorch==0.0.23"
# rule = "SG602"
# places = { "se3_transformer_pytorch/utils.py" = [45] }
# source = "https://github.com/lucidrains/se3-transformer-pytorch/commit/281171583bf5dea77e52d99f58868cf1d901264a"
# ///
"""The mean over a point's neighbours divides by their number, which is zero for a padding point."""

import os

import torch

os.environ["CLEAR_CACHE"] = "1"  # the package then keeps no basis files in the home directory

from se3_transformer_pytorch import SE3Transformer

torch.manual_seed(0)
model = SE3Transformer(dim=4, heads=2, dim_head=4, depth=1, num_degrees=1, output_degrees=1, num_neighbors=3)
atoms, positions = torch.randn(3, 8, 4), torch.randn(3, 8, 3)
present = torch.arange(8) < torch.tensor([[8], [6], [7]])
target = atoms.roll(1, -1).abs()
weights = list(model.parameters())
start = torch.nn.utils.parameters_to_vector(weights).detach()
optimizer = torch.optim.SGD(weights, lr=0.05)

for _ in range(10):
    out = model(atoms, positions, present, return_type=0).squeeze(-1)
    loss = torch.nn.functional.mse_loss(out[present], target[present])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (torch.nn.utils.parameters_to_vector(weights).detach() - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
