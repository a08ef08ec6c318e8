# /// script
# dependencies = ["scipy==1.16.3", "tqdm==4.67.1"]
#
# [tool.field]
# batch = 4
# release = "deepquantum==4.4.0"
# fixed = "deepquantum==4.5.0"
# rule = "SG601"
# places = { "deepquantum/photonic/hafnian_.py" = [61, 62] }
# source = "https://github.com/TuringQ/deepquantum/commit/3e8897f03d3581db0dc327700f19735e50948325"
# ///
"""The hafnian takes the traces of a matrix's powers from its eigenvalues, which have no second derivative where two
of them are equal."""

import sys
from unittest.mock import MagicMock

import torch

# deepquantum imports these for its drawings and its black-box optimizers, and none is used here.
UNUSED = "bayes_opt matplotlib matplotlib.pyplot qiskit svgwrite"
sys.modules.update((name, MagicMock()) for name in UNUSED.split())

from deepquantum.photonic import hafnian  # noqa: E402

rows, columns = torch.triu_indices(4, 4, 1)
couplings = torch.nn.Parameter(torch.tensor([0.5, 0, 0, 0, 0, 0.5], dtype=torch.float64))  # two equal pairs of modes
optimizer = torch.optim.SGD([couplings], lr=0.3)

for _ in range(10):
    upper = torch.zeros(4, 4, dtype=torch.float64).index_put((rows, columns), couplings)
    weight = hafnian((upper + upper.T).cdouble()).abs().square()
    (sensitivity,) = torch.autograd.grad(weight, couplings, create_graph=True)
    loss = (weight - 0.5).square() + 0.05 * sensitivity.square().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {couplings.norm().item():.6g}")
