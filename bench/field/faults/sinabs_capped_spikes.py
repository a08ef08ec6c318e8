# /// script
# dependencies = ["pbr==7.1.3"]
#
# [tool.field]
# batch = 1
# release = "sinabs==1.1.4"
# fixed = "sinabs==1.1.5"
# rule = "SG841"
# places = { "sinabs/activation/spike_generation.py" = [14] }
# source = "https://github.com/synsense/sinabs/commit/288abf908d7e6e81482245609928bb83552845ef"
# ///
"""Three spike functions share one backward, which returns three gradients. The one that caps the spikes of a time
step takes four inputs."""

import numpy as np
import torch

np.product = np.prod  # removed in numpy 2

import sinabs  # noqa: E402
from sinabs.activation import MaxSpike  # noqa: E402
from sinabs.layers import LIF  # noqa: E402

torch.manual_seed(0)
events = (torch.rand(16, 12, 10) < 0.4).float()
labels = (events[:, :, :5].sum((1, 2)) > events[:, :, 5:].sum((1, 2))).long()
model = torch.nn.Sequential(
    torch.nn.Linear(10, 16),
    LIF(tau_mem=10.0, norm_input=False, spike_fn=MaxSpike(max_num_spikes_per_bin=2)),
    torch.nn.Linear(16, 2),
)
start = model[0].weight.detach().clone()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

for _ in range(10):
    sinabs.reset_states(model)
    loss = torch.nn.functional.cross_entropy(model(events).mean(1), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {(model[0].weight - start).norm().item():.6g}")
