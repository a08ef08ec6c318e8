# /// script
# dependencies = ["pbr==7.1.3"]
#
# [tool.field]
# batch = 2
# release = "sinabs==1.2.0"
# fixed = "sinabs==1.2.1"
# rule = "SG201"
# places = { "sinabs/synopcounter.py" = [23, 24, 52, 54] }
# source = "https://github.com/synsense/sinabs/commit/f93c3b5595edb95a8ccbbe570a2e53058dbdd5fd"
# ///
"""The analyzer sums firing rates and synaptic operations over the batches, each with its graph. A penalty on those
statistics then leads the second backward into the graph of the first batch."""

import inspect

import numpy as np
import torch

np.product = np.prod  # removed in numpy 2

import sinabs  # noqa: E402
from sinabs.layers import IAF  # noqa: E402

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(10, 16), IAF(), torch.nn.Linear(16, 2))
analyzer = sinabs.SNNAnalyzer(model)
# The mean over batches is all that the older release offers, and an option in the newer one.
options = {"average": True} if "average" in inspect.signature(analyzer.get_model_statistics).parameters else {}
start = model[0].weight.detach().clone()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(10):
    events = (torch.rand(16, 12, 10) < 0.4).float()
    labels = (events[:, :, :5].sum((1, 2)) > events[:, :, 5:].sum((1, 2))).long()
    sinabs.reset_states(model)
    loss = torch.nn.functional.cross_entropy(model(events).mean(1), labels)
    statistics = analyzer.get_model_statistics(**options)
    loss = loss + 10 * (statistics["firing_rate"] - 0.05).square() + 1e-3 * statistics["synops"]
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {(model[0].weight - start).norm().item():.6g}")
