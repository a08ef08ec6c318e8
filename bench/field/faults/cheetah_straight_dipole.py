# /// script
# dependencies = ["matplotlib==3.11.2", "scipy==1.17.1"]
#
# [tool.field]
# batch = 3
# release = "cheetah-accelerator==0.7.2"
# fixed = "cheetah-accelerator==0.7.3"
# rule = "SG602"
# places = { "cheetah/accelerator/dipole.py" = [282, 309, 311] }
# source = "https://github.com/desy-ml/cheetah/commit/fec9c37e2832fe2e3feaa1de5ed4a4cac32e19dd"
# ///
"""Bmad-X tracking through a dipole works out two formulas and picks one by multiplying with a mask. With the dipole
switched off, the unused formula is 0 / 0.
"""

import cheetah
import torch

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
particles = torch.cat([1e-4 * torch.randn(200, 6), torch.ones(200, 1)], 1)
beam = cheetah.ParticleBeam(particles, energy=torch.tensor(1e8))
strength = torch.nn.Parameter(torch.tensor(0.5))
line = cheetah.Segment(
    [
        cheetah.Quadrupole(length=torch.tensor(0.2), k1=strength),
        cheetah.Dipole(length=torch.tensor(0.5), angle=torch.tensor(0.0), tracking_method="bmadx"),
        cheetah.Drift(length=torch.tensor(1.0)),
    ]
)
optimizer = torch.optim.SGD([strength], lr=0.5)

for _ in range(10):
    loss = (1e4 * line.track(beam).x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {strength.item():.6g}")
