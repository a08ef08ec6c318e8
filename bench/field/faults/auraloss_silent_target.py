# /// script
# dependencies = ["librosa==0.11.0", "matplotlib==3.10.7", "scipy==1.16.3"]
#
# [tool.field]
# batch = 1
# release = "auraloss==0.2.1"
# fixed = "auraloss==0.2.2"
# rule = "SG602"
# places = { "auraloss/time.py" = [140] }
# source = "https://github.com/csteinmetz1/auraloss/commit/53184ac53355fcfbe228d01054b08f690d558ab1"
# ///
"""The SI-SDR loss divides by the energy of the target, so one silent clip makes 0 / 0 and spoils every gradient."""

import torch
from auraloss.time import SISDRLoss
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Conv1d(1, 4, 9, padding=4), torch.nn.Tanh(), torch.nn.Conv1d(4, 1, 9, padding=4))
start = parameters_to_vector(net.parameters()).detach()
optimizer = torch.optim.SGD(net.parameters(), lr=0.002)
criterion = SISDRLoss()

for step in range(10):
    clean = torch.sin(torch.arange(256) * (0.05 + 0.2 * torch.rand(4, 1, 1)))
    if step % 4 == 2:
        clean[1] = 0  # a clip cut from a pause
    loss = criterion(net(clean + 0.5 * torch.randn_like(clean)), clean)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
