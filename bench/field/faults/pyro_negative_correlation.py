# /// script
# dependencies = ["opt-einsum==3.4.0", "pyro-api==0.1.2", "tqdm==4.70.2"]
#
# [tool.field]
# batch = 2
# release = "pyro-ppl==1.8.3"
# fixed = "pyro-ppl==1.8.4"
# rule = "SG602"
# places = { "pyro/distributions/sine_bivariate_von_mises.py" = [133, 140] }
# source = "https://github.com/pyro-ppl/pyro/commit/0b1818c8d5e88244a99671c077af59ec2618472f"
# ///
"""The normaliser of the sine model for pairs of angles sums even powers of the correlation, and forms them from its
logarithm. Once the data have pulled the correlation below zero, the loss and the gradients are NaN."""

import torch

version, torch.__version__ = torch.__version__, "1.13.0"  # the older release refuses to import under torch 2
from pyro.distributions import SineBivariateVonMises  # noqa: E402

torch.__version__ = version

torch.manual_seed(0)
phi = 0.6 * torch.randn(64)
angles = torch.stack([phi + 0.3, -0.7 * phi + 0.4 * torch.randn(64)], 1)

location = torch.zeros(2, requires_grad=True)
log_concentration = torch.ones(2, requires_grad=True)
correlation = torch.tensor(0.25, requires_grad=True)
optimizer = torch.optim.SGD([location, log_concentration, correlation], lr=0.3)

for _ in range(12):
    model = SineBivariateVonMises(*location, *log_concentration.exp(), correlation=correlation, validate_args=False)
    loss = -model.log_prob(angles).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {correlation.item():.6g} {log_concentration.norm().item():.6g}")
