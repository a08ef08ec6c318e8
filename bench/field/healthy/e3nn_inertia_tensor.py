# /// script
# dependencies = ["e3nn==0.6.0"]
#
# [tool.field]
# batch = 2
# ///
"""Trains an equivariant tensor-product network to predict the second moments of small point clouds."""

import torch
from e3nn import io, nn, o3


class Network(torch.nn.Module):
    def __init__(self, irreps_out):
        super().__init__()
        self.harmonics = o3.SphericalHarmonics([0, 1, 2], normalize=False, normalization="norm")
        self.gate = nn.Gate("4x0e", [torch.nn.functional.silu], "4x0e", [torch.sigmoid], "2x1o + 2x2e")
        self.product = o3.FullyConnectedTensorProduct(
            self.harmonics.irreps_out, self.harmonics.irreps_out, self.gate.irreps_in
        )
        self.readout = o3.FullyConnectedTensorProduct(self.gate.irreps_out, self.harmonics.irreps_out, irreps_out)

    def forward(self, points):
        harmonics = self.harmonics(points)
        return self.readout(self.gate(self.product(harmonics, harmonics)), harmonics).mean(dim=1)


torch.manual_seed(0)
symmetric = io.CartesianTensor("ij=ji")
clouds = 0.5 * torch.randn(160, 5, 3)
moments = symmetric.from_cartesian(clouds.mT @ clouds / 5)
model = Network(symmetric)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-2, amsgrad=True)

for _ in range(3):
    for rows in torch.randperm(128).split(16):
        loss = torch.nn.functional.mse_loss(model(clouds[rows]), moments[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

with torch.no_grad():
    print(f"result {torch.nn.functional.mse_loss(model(clouds[128:]), moments[128:]):.6g}")
