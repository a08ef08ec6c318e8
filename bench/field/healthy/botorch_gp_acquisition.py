# /// script
# dependencies = ["botorch==0.18.1"]
#
# [tool.field]
# batch = 2
# ///
"""Fits a Gaussian process by its marginal likelihood with Adam, then picks the next point by expected improvement."""

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize, Standardize
from botorch.optim import optimize_acqf
from botorch.optim.fit import fit_gpytorch_mll_torch
from botorch.test_functions import Branin
from gpytorch.mlls import ExactMarginalLogLikelihood

torch.manual_seed(0)
problem = Branin(noise_std=1.0, negate=True)
low, high = problem.bounds
points = low + (high - low) * torch.rand(24, 2, dtype=torch.float64)
values = problem(points).unsqueeze(-1)

model = SingleTaskGP(
    points, values, input_transform=Normalize(2, bounds=problem.bounds), outcome_transform=Standardize(1)
)
likelihood = ExactMarginalLogLikelihood(model.likelihood, model)
fit = fit_gpytorch_mll_torch(
    likelihood, step_limit=30, optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.02)
)

model.eval()
acquisition = LogExpectedImprovement(model, best_f=values.max())
candidate, score = optimize_acqf(acquisition, problem.bounds, q=1, num_restarts=2, raw_samples=32)
print(f"result {fit.fval:.6g} {score:.6g} {candidate[0, 0]:.6g} {candidate[0, 1]:.6g}")
