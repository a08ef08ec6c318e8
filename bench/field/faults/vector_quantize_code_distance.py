# /// script
# dependencies = ["einops==0.8.2", "einx==0.3.0"]
#
# [tool.field]
# batch = 1
# release = "vector-quantize-pytorch==1.22.16"
# fixed = "vector-quantize-pytorch==1.22.17"
# rule = "SG601"
# places = { "vector_quantize_pytorch/vector_quantize_pytorch.py" = [52, 56] }
# source = "https://github.com/lucidrains/vector-quantize-pytorch/commit/b1ea624ab578f71712c8354eac8296e7b252a652"
# tolerance = 1e-2
# ///
"""The distance to the codes is a square root without a floor. After k-means initialisation a code can equal an input,
and the cross-entropy commitment loss then differentiates that root at zero.
"""

import torch
from vector_quantize_pytorch import VectorQuantize

torch.manual_seed(0)
encoder, decoder = torch.nn.Linear(12, 4), torch.nn.Linear(4, 12)
quantizer = VectorQuantize(dim=4, codebook_size=32, kmeans_init=True, commitment_use_cross_entropy_loss=True)
model = torch.nn.ModuleList([encoder, quantizer, decoder])
weights = list(model.parameters())
start = torch.nn.utils.parameters_to_vector(weights).detach()
optimizer = torch.optim.SGD(weights, lr=0.05)

for _ in range(10):
    frames = torch.randn(4, 20, 12)
    codes, _, commitment = quantizer(encoder(frames))
    loss = torch.nn.functional.mse_loss(decoder(codes), frames) + commitment.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (torch.nn.utils.parameters_to_vector(weights).detach() - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
