# /// script
# dependencies = ["einops==0.8.2"]
#
# [tool.field]
# batch = 1
# release = "vector-quantize-pytorch==1.6.20"
# fixed = "vector-quantize-pytorch==1.6.21"
# rule = "SG861"
# places = { "vector_quantize_pytorch/vector_quantize_pytorch.py" = [335, 338, 339] }
# source = "https://github.com/lucidrains/vector-quantize-pytorch/commit/16c56b5c96d34f7763864142977b171b1f107111"
# ///
"""With `affine_param`, the running mean and variance are stored with their graphs, which chain up over all steps."""

import torch
from vector_quantize_pytorch import VectorQuantize

torch.manual_seed(0)
encoder, decoder = torch.nn.Linear(12, 4), torch.nn.Linear(4, 12)
quantizer = VectorQuantize(dim=4, codebook_size=16, kmeans_init=True, threshold_ema_dead_code=2, affine_param=True)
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
print("result", sum(buffer.grad_fn is not None for buffer in model.buffers()))
