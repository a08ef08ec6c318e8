# /// script
# dependencies = ["numpy==1.26.4", "scipy==1.11.4"]
#
# [tool.field]
# batch = 4
# release = "POT==0.9.0"
# fixed = "POT==0.9.1"
# rule = "SG601"
# places = { "ot/lp/solver_1d.py" = [725, 726, 733] }
# source = "https://github.com/PythonOT/POT/commit/9aa96c8247afd6e98d8bd470a6adb1be0f1c467e"
# ///
"""The search for the best rotation of each circle divides by a difference of slopes, and then masks out the circles
where that is zero. Their gradient is NaN."""

import ot
import torch

torch.manual_seed(0)
noise = torch.randn(30, 3)
phases = (0.08 * torch.randn(40, 10) + torch.rand(10)) % 1  # ten circles, in turns
model = torch.nn.Linear(3, 10)
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

for _ in range(10):
    loss = ot.wasserstein_circle(model(noise).sigmoid(), phases, p=2).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if not model.weight.isfinite().all():
        break  # the search never ends on NaN

moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {loss.item():.6g} {moved.norm():.6g}")
