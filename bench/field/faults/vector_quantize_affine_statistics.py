# /// script
# dependencies = ["einops==0.8.2"]
#
# [tool.field]
# batch = 1
# release = "vector-quantize-pytorch==1.6.20"
# fixed = "vector-quantize-pytorch==1.6.21"
# rule = "SG201"
# places = { "vector_quantize_pytorch/vector_quantize_pytorch.py" = [335, 338] }
# source = "https://github.com/lucidrains/vector-quantize-pytorch/commit/16c56b5c96d34f7763864142977b171b1f107111"
# ///
"""The running mean and variance of the affine codebook keep their graph, which the next step's backward reaches."""

import torch
from torch.nn.utils import parameters_to_vector
from vector_quantize_pytorch import VectorQuantize

torch.manual_seed(0)
encoder, decoder = torch.nn.Linear(8, 4), torch.nn.Linear(4, 8)
quantizer = VectorQuantize(
    dim=4, codebook_size=16, affine_param=True, threshold_ema_dead_code=2, commitment_use_cross_entropy_loss=True
)
net = torch.nn.ModuleList([encoder, quantizer, decoder])
start = parameters_to_vector(net.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

for _ in range(10):
    x = torch.randn(4, 20, 8)
    codes, _, commitment = quantizer(encoder(x))
    loss = (decoder(codes) - x).square().mean() + commitment.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
