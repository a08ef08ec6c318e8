# /// script
# dependencies = [
#     "cloudpickle==3.1.3", "imageio==2.37.0", "pydantic==2.14.4",
#     "scikit-learn==1.7.2", "scipy==1.16.2", "tqdm==4.67.1",
# ]
#
# [tool.field]
# batch = 2
# release = "pythae==0.1.1"
# fixed = "pythae==0.1.2"
# rule = "SG601"
# places = { "pythae/models/svae/svae_model.py" = [150] }
# source = "https://github.com/clementchadebec/benchmark_VAE/commit/dc0a1366d52b1b4294125653c66212f6949267c2"
# tolerance = 1e-2
# ///
"""The hyperspherical VAE takes the square root of 1 - w**2 for a sampled cosine w. On a circle, w soon rounds to 1."""

import torch
from pythae.models import SVAE, SVAEConfig

torch.manual_seed(0)
model = SVAE(SVAEConfig(input_dim=(1, 4, 4), latent_dim=2, reconstruction_loss="bce"))
images = (torch.rand(512, 1, 4, 4) < torch.rand(1, 1, 4, 4)).float()
weights = list(model.parameters())
start = torch.nn.utils.parameters_to_vector(weights).detach()
optimizer = torch.optim.SGD(weights, lr=0.05)

for _ in range(20):
    loss = model({"data": images}).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (torch.nn.utils.parameters_to_vector(weights).detach() - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
