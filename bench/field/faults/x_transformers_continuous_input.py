# /// script
# dependencies = ["einops==0.8.2"]
#
# [tool.field]
# batch = 4
# release = "x-transformers==0.14.2"
# fixed = "x-transformers==0.14.3"
# rule = "SG101"
# places = { "x_transformers/x_transformers.py" = [846, 847] }
# source = "https://github.com/lucidrains/x-transformers/commit/67da12a3a8b15af08bd56be33ab9bcc1d221b01f"
# ///
"""The wrapper for continuous inputs adds the positions in place. Without an input projection, that overwrites the
caller's tensor, which the activation before it has saved."""

import sys
from unittest.mock import MagicMock

import torch

sys.modules["entmax"] = MagicMock()  # imported for an option that is off here

from x_transformers import ContinuousTransformerWrapper, Encoder  # noqa: E402

torch.manual_seed(0)
signals = torch.randn(16, 8, 3)
targets = signals.cumsum(1)[..., :1] / 3
encoder = Encoder(dim=16, depth=1, heads=2)
model = torch.nn.Sequential(
    torch.nn.Linear(3, 16),
    torch.nn.ReLU(),
    ContinuousTransformerWrapper(max_seq_len=8, attn_layers=encoder, dim_out=1),
)
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

for _ in range(10):
    loss = (model(signals) - targets).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {loss.item():.6g} {moved.norm():.6g}")
