# /// script
# dependencies = ["scipy==1.16.3"]
#
# [tool.field]
# batch = 3
# release = "gpytorch==1.3.0"
# fixed = "gpytorch==1.3.1"
# rule = "SG101"
# places = { "gpytorch/kernels/rbf_kernel_grad.py" = [111] }
# source = "https://github.com/cornellius-gp/gpytorch/commit/498a4bc8b9637940577852bb9d529c346c6e9363"
# ///
"""The diagonal of the RBF kernel with derivatives squares the length scale in place. With `exp` as the constraint's
transform, the backward needs the value that was overwritten.
"""

import gpytorch
import torch

torch.manual_seed(0)
positive = gpytorch.constraints.Positive(transform=torch.exp, inv_transform=torch.log)
kernel = gpytorch.kernels.RBFKernelGrad(lengthscale_constraint=positive)
optimizer = torch.optim.Adam(kernel.parameters(), lr=0.05)

for _ in range(12):
    x = 3 * torch.rand(16, 1)
    observed = torch.cat([(2 * x).sin(), 2 * (2 * x).cos()], 1).flatten()
    variance = kernel(x, diag=True) + 0.01
    loss = (observed.square() / variance + variance.log()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {kernel.lengthscale.item():.6g}")
