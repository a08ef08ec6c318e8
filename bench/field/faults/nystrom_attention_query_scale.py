# /// script
# dependencies = ["einops==0.8.2"]
#
# [tool.field]
# batch = 1
# release = "nystrom-attention==0.0.10"
# fixed = "nystrom-attention==0.0.11"
# rule = "SG402"
# places = { "nystrom_attention/nystrom_attention.py" = [91] }
# source = "https://github.com/lucidrains/nystrom-attention/commit/80702a9494e1fed49348795be074e74d759b0cfd"
# ///
"""The queries are a view of one chunk of the joint projection, and are scaled in place."""

import torch
from nystrom_attention import Nystromformer

torch.manual_seed(0)
model = Nystromformer(dim=16, depth=2, dim_head=8, heads=2, num_landmarks=4)
tokens = torch.randn(4, 16, 16)
target = tokens.roll(1, 1)
weights = list(model.parameters())
start = torch.nn.utils.parameters_to_vector(weights).detach()
optimizer = torch.optim.SGD(weights, lr=0.05)

for _ in range(10):
    loss = torch.nn.functional.mse_loss(model(tokens), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (torch.nn.utils.parameters_to_vector(weights).detach() - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
