# /// script
# dependencies = ["jaxtyping==0.3.2", "scipy==1.15.3"]
#
# [tool.field]
# batch = 4
# release = "ml4gw==0.8.0"
# fixed = "ml4gw==0.8.1"
# rule = "SG602"
# places = { "ml4gw/waveforms/cbc/phenom_d.py" = [94, 96, 1100, 1125] }
# source = "https://github.com/ML4GW/ml4gw/commit/5ad553ddf56798923a6f187eae2c83830bc94a70"
# ///
"""For two equal masses, rounding can push the symmetric mass ratio above 1/4. IMRPhenomD then takes the square root of
a negative number, and the waveform is NaN."""

import sys
from unittest.mock import MagicMock

import torch
from torch.nn.utils import parameters_to_vector

# ml4gw imports these for its data loaders and transforms, and none is used here.
UNUSED = "h5py torchaudio torchaudio.functional torchaudio.transforms"
sys.modules.update((name, MagicMock()) for name in UNUSED.split())

from ml4gw.waveforms import IMRPhenomD  # noqa: E402

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
start = parameters_to_vector(net.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.02)
waveform, frequencies = IMRPhenomD(), torch.linspace(20, 120, 32)
ones, zeros = torch.ones(16), torch.zeros(16)

for _ in range(10):
    chirp_mass = 15 + 15 * torch.rand(16)
    mass_ratio = torch.tensor([1.0, 0.75, 0.5, 0.25]).repeat(4)
    _, plus = waveform(frequencies, chirp_mass, mass_ratio, 0.2 * ones, 0.1 * ones, 500 * ones, zeros, zeros, 20.0)
    loss = (net((1e23 * plus).abs()).squeeze(1) - chirp_mass / 30).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
