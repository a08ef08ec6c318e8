# /// script
# dependencies = ["matplotlib==3.11.2"]
#
# [tool.field]
# batch = 3
# release = "nflows==0.11"
# fixed = "nflows==0.12"
# rule = "SG861"
# places = { "nflows/transforms/normalization.py" = [106, 107] }
# source = "https://github.com/bayesiains/nflows/commit/36dcabc9dceef9be4b518232f57d9445e6511240"
# ///
"""The batch normalization transform adds each batch's mean and variance to its running statistics with their graphs,
so the buffers hold on to the graph of every step."""

import torch
from nflows.distributions.normal import StandardNormal
from nflows.flows.base import Flow
from nflows.transforms.autoregressive import MaskedAffineAutoregressiveTransform
from nflows.transforms.base import CompositeTransform
from nflows.transforms.normalization import BatchNorm


def count_nodes(tensors):
    seen, waiting = set(), [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(parent for parent, _ in node.next_functions)
    return len(seen)


torch.manual_seed(0)
layers = [MaskedAffineAutoregressiveTransform(2, 16), BatchNorm(2), MaskedAffineAutoregressiveTransform(2, 16)]
flow = Flow(CompositeTransform(layers), StandardNormal([2]))
optimizer = torch.optim.SGD(flow.parameters(), lr=0.02)

for _ in range(20):
    first = torch.randn(64)
    points = torch.stack([first, 0.5 * first.square() + 0.3 * torch.randn(64)], 1)
    loss = -flow.log_prob(points).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {count_nodes(flow.buffers())} {loss.item():.6g} {layers[1].running_var.sum().item():.6g}")
