# /// script
# dependencies = ["pyro-ppl==1.9.2"]
#
# [tool.field]
# batch = 1
# ///
"""Trains a variational autoencoder on binary patterns with Pyro's stochastic variational inference."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import ClippedAdam
from torch import nn
from torch.utils.data import DataLoader


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(20, 32), nn.Softplus(), nn.Linear(32, 6))
        self.decoder = nn.Sequential(nn.Linear(3, 32), nn.Softplus(), nn.Linear(32, 20))

    def model(self, x):
        pyro.module("decoder", self.decoder)
        with pyro.plate("data", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(3), 1.0).to_event(1))
            pyro.sample("x", dist.Bernoulli(logits=self.decoder(z)).to_event(1), obs=x)

    def guide(self, x):
        pyro.module("encoder", self.encoder)
        loc, log_scale = self.encoder(x).chunk(2, dim=-1)
        with pyro.plate("data", len(x)):
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))


pyro.set_rng_seed(0)
patterns = torch.bernoulli(torch.sigmoid(3 * torch.randn(4, 20))[torch.randint(4, (320,))])
vae = VAE()
svi = SVI(vae.model, vae.guide, ClippedAdam({"lr": 1e-2, "lrd": 0.99}), Trace_ELBO())
for _ in range(3):
    total = sum(svi.step(batch) for batch in DataLoader(patterns[:256], batch_size=32, shuffle=True))
    held_out = svi.evaluate_loss(patterns[256:])
print(f"result {total / 256:.6g} {held_out / 64:.6g}")
