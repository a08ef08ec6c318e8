# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py"]
# without = "compile"
# step = 13
# ///
"""A temperature is declared constant to avoid a graph break, so the compiled model misses its fall by 4% at step 13."""

import torch
import torch.nn.functional as F
from torch import nn

schedule = {"temperature": 0.5}


@torch.compiler.assume_constant_result  # mistake
def temperature():
    return schedule["temperature"]


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(12, 8), nn.Linear(12, 8)

    def forward(self, a, b):
        return F.normalize(self.left(a)) @ F.normalize(self.right(b)).T / temperature()  # mistake


torch.manual_seed(0)
lefts = torch.randn(20, 16, 12)
rights = lefts.flip(-1) + 0.3 * torch.randn(20, 16, 12)
model = torch.compile(Matcher(), backend="aot_eager")
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step, (a, b) in enumerate(zip(lefts, rights, strict=True), 1):
    loss = F.cross_entropy(model(a, b), torch.arange(16))  # mistake
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 12 == 0:
        schedule["temperature"] *= 0.96
print(loss.item())
