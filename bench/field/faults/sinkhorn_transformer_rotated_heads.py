# /// script
# dependencies = []
#
# [tool.field]
# batch = 4
# release = "sinkhorn-transformer==0.7.5"
# fixed = "sinkhorn-transformer==0.7.6"
# rule = "SG402"
# places = { "sinkhorn_transformer/sinkhorn_transformer.py" = [596, 597, 598, 678, 721] }
# source = "https://github.com/lucidrains/sinkhorn-transformer/commit/7016f488e3e56cb1b0ce02af00147126edbe9423"
# ///
"""Causal attention rotates half of its heads in place. The keys and values are views that come from one `chunk`."""

import fractions
import math

import torch

fractions.gcd = lambda a, b: math.gcd(int(a), int(b))  # removed in Python 3.9, and it took floats

from sinkhorn_transformer import SinkhornTransformerLM  # noqa: E402

torch.manual_seed(0)
tokens = (torch.randint(12, (8, 1)) + torch.arange(17)) % 12
model = SinkhornTransformerLM(num_tokens=12, dim=16, max_seq_len=16, depth=1, heads=2, bucket_size=4, causal=True)
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(10):
    loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {loss.item():.6g} {moved.norm():.6g}")
