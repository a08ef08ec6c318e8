# /// script
# dependencies = ["beartype==0.22.2", "einops==0.8.2", "opt-einsum==3.4.0"]
#
# [tool.field]
# batch = 3
# release = "equiformer-pytorch==0.3.1"
# fixed = "equiformer-pytorch==0.3.2"
# rule = "SG602"
# places = { "equiformer_pytorch/basis.py" = [160, 180] }
# source = "https://github.com/lucidrains/equiformer-pytorch/commit/099e9f7b9f912df1f1ebcf1c1e3263d394515d3c"
# ///
"""The rotation that turns an edge onto the reference axis is 0 / 0 for an edge that points exactly the opposite way,
as some do on a lattice.
"""

import os

import torch
from torch.nn.utils import parameters_to_vector

os.environ["CLEAR_CACHE"] = "1"  # or the package writes its bases to the home folder

from equiformer_pytorch import Equiformer

torch.manual_seed(0)
net = Equiformer(dim=4, num_tokens=3, heads=1, dim_head=4, depth=1, radial_hidden_dim=8, reduce_dim_out=True)
start = parameters_to_vector(net.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.02)
corners = torch.cartesian_prod(*3 * [torch.tensor([0.0, 1.0])]).repeat(4, 1, 1)

for _ in range(8):
    atoms = torch.randint(3, (4, 8))
    charge, _ = net(atoms, corners, mask=torch.ones(4, 8, dtype=torch.bool))
    loss = (charge - (atoms - 1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
