# /// script
# dependencies = ["snntorch==1.0.0"]
#
# [tool.field]
# batch = 1
# ///
"""Trains a spiking network of leaky neurons on rate-coded patterns with surrogate gradients through time."""

import snntorch as snn
import snntorch.functional as SF
import torch
from snntorch import spikegen, surrogate, utils
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
labels = torch.randint(4, (320,))
rates = torch.sigmoid(2 * torch.randn(4, 24)[labels] + torch.randn(320, 24))
loader = DataLoader(TensorDataset(rates[:256], labels[:256]), batch_size=32, shuffle=True)
network = nn.Sequential(
    nn.Linear(24, 32),
    snn.Leaky(beta=0.9, learn_beta=True, spike_grad=surrogate.fast_sigmoid(), init_hidden=True),
    nn.Linear(32, 4),
    snn.Leaky(beta=0.9, spike_grad=surrogate.fast_sigmoid(), init_hidden=True, output=True),
)
criterion = SF.ce_rate_loss()
optimizer = torch.optim.Adam(network.parameters(), lr=5e-3)


def output_spikes(batch):
    utils.reset(network)
    return torch.stack([network(frame)[0] for frame in spikegen.rate(batch, num_steps=10)])


for _ in range(3):
    for x, y in loader:
        loss = criterion(output_spikes(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

network.eval()
with torch.no_grad():
    spikes = output_spikes(rates[256:])
print(f"result {criterion(spikes, labels[256:]).item():.6g} {SF.accuracy_rate(spikes, labels[256:]):.6g}")
