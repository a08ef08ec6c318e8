# /// script
# dependencies = ["matplotlib==3.11.2", "scipy==1.17.1"]
#
# [tool.field]
# batch = 3
# release = "cheetah-accelerator==0.7.2"
# fixed = "cheetah-accelerator==0.7.3"
# rule = "SG501"
# places = { "cheetah/particles/particle_beam.py" = [322] }
# source = "https://github.com/desy-ml/cheetah/commit/957f078360e47fcdd0d452f445f05d3d2ceaee0a"
# ///
"""A beam's particles are drawn with `sample`, which records no graph, so a loss on them cannot fit the parameters of
the beam.
"""

import cheetah
import torch

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
offset, log_width = torch.nn.Parameter(torch.tensor(0.0)), torch.nn.Parameter(torch.tensor(0.0))
optimizer = torch.optim.SGD([offset, log_width], lr=0.1)
drift = cheetah.Drift(length=torch.tensor(1.0))
known = dict.fromkeys(("sigma_px", "sigma_y", "sigma_py", "sigma_tau", "sigma_p"), torch.tensor(1e-5))

for _ in range(12):
    beam = cheetah.ParticleBeam.from_parameters(300, mu_x=1e-4 * offset, sigma_x=1e-4 * log_width.exp(), **known)
    x = 1e4 * drift.track(beam).x
    loss = (x.mean() - 0.5).square() + (x.std() - 1.5).square()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {offset.item():.6g} {log_width.item():.6g}")
