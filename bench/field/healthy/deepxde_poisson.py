# /// script
# dependencies = ["deepxde==1.15.0"]
#
# [tool.field]
# batch = 2
# ///
"""Trains a physics-informed network on a Poisson equation with Dirichlet boundaries."""

import os

os.environ["DDE_BACKEND"] = "pytorch"

import deepxde as dde
import numpy as np
import torch


def residual(x, u):
    return dde.grad.hessian(u, x) + np.pi**2 * torch.sin(np.pi * x)


def solution(x):
    return np.sin(np.pi * x)


dde.config.set_random_seed(0)
interval = dde.geometry.Interval(-1, 1)
boundary = dde.icbc.DirichletBC(interval, solution, lambda x, on_boundary: on_boundary)
data = dde.data.PDE(interval, residual, boundary, num_domain=32, num_boundary=2, solution=solution, num_test=50)
model = dde.Model(data, dde.nn.FNN([1, 24, 24, 1], "tanh", "Glorot uniform"))
model.compile("adam", lr=1e-2, loss_weights=[1, 10], metrics=["l2 relative error"])
_, state = model.train(iterations=40, display_every=10)
print(f"result {sum(state.loss_test):.6g} {state.metrics_test[0]:.6g}")
