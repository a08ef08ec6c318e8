# /// script
# dependencies = []
#
# [tool.pair]
# commands = ["python train.py", "python train.py --preview-every 12"]
# step = 13
# cause = "random"
# ///
"""The previews of a variational autoencoder are drawn from the generator that also gives training its noise."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--preview-every", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(0)
data = torch.sigmoid(torch.randn(30, 32, 3) @ torch.randn(3, 20))
encoder = nn.Sequential(nn.Linear(20, 32), nn.Softplus(), nn.Linear(32, 8))
decoder = nn.Sequential(nn.Linear(4, 32), nn.Softplus(), nn.Linear(32, 20))
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=3e-3)
for step, x in enumerate(data, 1):
    mean, log_variance = encoder(x).chunk(2, 1)
    latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
    divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
    loss = (F.binary_cross_entropy_with_logits(decoder(latent), x, reduction="sum") + divergence) / len(x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if args.preview_every and step % args.preview_every == 0:
        with torch.no_grad():
            print("preview:", decoder(torch.randn(8, 4)).sigmoid().mean().item())
print(loss.item())
