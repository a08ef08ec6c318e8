# /// script
# dependencies = ["einops==0.8.2"]
#
# [tool.field]
# batch = 3
# release = "rotary-embedding-torch==0.3.3"
# fixed = "rotary-embedding-torch==0.3.5"
# rule = "SG201"
# places = { "rotary_embedding_torch/rotary_embedding_torch.py" = [200, 201, 211, 212] }
# source = "https://github.com/lucidrains/rotary-embedding-torch/commit/2cab6c4d94edabcbc00e450477b88ce22ea73bf2"
# ///
"""The rotation angles are cached by sequence length even when their frequencies are learned, so the second step
reuses the angles of the first, with their graph."""

import torch
from rotary_embedding_torch import RotaryEmbedding
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 16)
        self.project = nn.Linear(16, 48)
        self.rotary = RotaryEmbedding(8, learned_freq=True)
        self.head = nn.Linear(16, 10)

    def forward(self, tokens):
        q, k, v = self.project(self.embed(tokens)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        q, k = self.rotary.rotate_queries_or_keys(q), self.rotary.rotate_queries_or_keys(k)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        return self.head(mixed.transpose(1, 2).flatten(2))


torch.manual_seed(0)
model = Attention()
start = model.rotary.freqs.detach().clone()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

for _ in range(12):
    tokens = torch.randint(10, (16, 8))
    loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), tokens.roll(1, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {(model.rotary.freqs - start).norm().item():.6g}")
