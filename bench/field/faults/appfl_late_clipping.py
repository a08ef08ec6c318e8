# /// script
# dependencies = ["omegaconf==2.3.0"]
#
# [tool.field]
# batch = 3
# release = "appfl==1.0.1"
# fixed = "appfl==1.0.2"
# rule = "SG753"
# places = { "appfl/algorithm/trainer/vanilla_trainer.py" = [231, 235] }
# source = "https://github.com/APPFL/APPFL/pull/198"
# ///
"""A client's trainer clips the gradients after the optimizer's step, so the limit has no effect on the weights."""

import sys
from unittest.mock import MagicMock

import torch
from omegaconf import OmegaConf
from torch.nn.utils import parameters_to_vector

sys.modules.update((name, MagicMock()) for name in ("matplotlib", "matplotlib.pyplot"))  # appfl's plots are not used

from appfl.algorithm.trainer import VanillaTrainer  # noqa: E402

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
start = parameters_to_vector(net.parameters()).detach()
x = torch.randn(64, 6)
y = 3 * x[:, :2].sum(1, keepdim=True)
settings = {
    "mode": "epoch",
    "num_local_epochs": 2,
    "train_batch_size": 16,
    "optim": "SGD",
    "optim_args": {"lr": 0.05},
    "clip_grad": True,
    "clip_value": 1.0,
    "clip_norm": 2,
}
trainer = VanillaTrainer(
    model=net,
    loss_fn=torch.nn.MSELoss(),
    metric=lambda true, predicted: abs(true - predicted).mean(),
    train_dataset=torch.utils.data.TensorDataset(x, y),
    train_configs=OmegaConf.create(settings),
    logger=MagicMock(),
)

for _ in range(2):
    trainer.train()

moved = (parameters_to_vector(net.parameters()) - start).norm()
print(f"result {(net(x) - y).square().mean().item():.6g} {moved.item():.6g}")
