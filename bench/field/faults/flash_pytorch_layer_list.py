# /// script
# dependencies = ["einops==0.8.2", "rotary-embedding-torch==0.1.5"]
#
# [tool.field]
# batch = 2
# release = "FLASH-pytorch==0.0.12"
# fixed = "FLASH-pytorch==0.0.14"
# rule = "SG701"
# places = { "flash_pytorch/flash_pytorch.py" = [373] }
# source = "https://github.com/lucidrains/FLASH-pytorch/commit/6ef50733c46d7dac7e30f28b492e425bfc3238ed"
# ///
"""The transformer keeps its layers in a plain list, so only the embeddings and the output head are trained."""

import torch
from flash_pytorch import FLASHTransformer

torch.manual_seed(0)
model = FLASHTransformer(num_tokens=20, dim=16, depth=2, group_size=4, query_key_dim=8, causal=True)
tokens = torch.randint(20, (4, 13))
weights = list(model.parameters())
start = torch.nn.utils.parameters_to_vector(weights).detach()
optimizer = torch.optim.SGD(weights, lr=0.2)

for _ in range(12):
    logits = model(tokens[:, :-1])
    loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (torch.nn.utils.parameters_to_vector(weights).detach() - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
