# /// script
# dependencies = ["imageio==2.39.0", "pydantic==2.14.4", "scikit-learn==1.9.1", "scipy==1.17.1", "tqdm==4.70.2"]
#
# [tool.field]
# batch = 2
# release = "pythae==0.1.1"
# fixed = "pythae==0.1.2"
# rule = "SG601"
# places = { "pythae/models/svae/svae_model.py" = [150] }
# source = "https://github.com/clementchadebec/benchmark_VAE/commit/dc0a1366d52b1b4294125653c66212f6949267c2"
# tolerance = 0.1  # training is chaotic here: floors from 1e-30 to 1e-6 move the result by 5%
# ///
"""The hyperspherical VAE samples a height `w` and takes `sqrt(1 - w**2)` as the radius at that height. On a circle,
some samples fall so near the mean direction that `w` rounds to 1, where the root has no finite slope."""

import torch
from pythae.models import SVAE, SVAEConfig

torch.manual_seed(0)
phase = 6.28 * torch.rand(512, 1)
waves = 0.5 + 0.5 * (phase + torch.linspace(0, 6.28, 12)).sin()

model = SVAE(SVAEConfig(input_dim=(12,), latent_dim=2, reconstruction_loss="bce"))
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

for _ in range(15):
    loss = model({"data": waves}).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {loss.item():.6g} {moved.norm():.6g}")
