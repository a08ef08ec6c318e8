# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py"]
# without = "autocast"
# ///
"""A small vision Transformer under bfloat16 autocast, against itself in float32."""

import torch
import torch.nn.functional as F
from torch import nn


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 32, 4, 4)
        self.positions = nn.Parameter(0.02 * torch.randn(9, 32))
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(32, 5)

    def forward(self, images):
        return self.head(self.blocks(self.patches(images).flatten(2).mT + self.positions).mean(1))


torch.manual_seed(0)
labels = torch.randint(5, (20, 16))
images = torch.randn(5, 3, 12, 12)[labels] + torch.randn(20, 16, 3, 12, 12)
model = VisionTransformer()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05)
for x, y in zip(images, labels, strict=True):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print(loss.item())
