# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --fuse"]
# ///
"""A denoiser in bfloat16 whose head and modulation start at zero, with three layers of modulation or one."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--fuse", action="store_true")
args = parser.parse_args()


def zeroed(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp
        self.modulation = zeroed(8, 48) if args.fuse else nn.ModuleList(zeroed(8, 16) for _ in range(3))

    def forward(self, x, time):
        if args.fuse:
            gate, shift, scale = self.modulation(time).chunk(3, -1)
            return torch.addcmul(x, gate, self.mlp(torch.addcmul(shift, F.layer_norm(x, (16,)), 1 + scale)))
        shift, scale, gate = (layer(time) for layer in self.modulation)
        return x + gate * self.mlp(F.layer_norm(x, (16,)) * (1 + scale) + shift)


torch.manual_seed(0)
clean, noises, times = torch.randn(30, 64, 4).sign(), torch.randn(30, 64, 4), torch.rand(30, 64, 1)
stem = nn.Linear(4, 16)
mlps = [nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 16)) for _ in range(2)]
blocks, head = nn.ModuleList(map(Block, mlps)), zeroed(16, 4)
model = nn.ModuleList([stem, blocks, head])
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for sample, noise, time in zip(clean, noises, times, strict=True):
    with torch.autocast("cpu", torch.bfloat16):
        x = stem(sample.lerp(noise, time))
        for block in blocks:
            x = block(x, torch.cos(time * torch.arange(8)))
        loss = F.mse_loss(head(x), noise - sample)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
