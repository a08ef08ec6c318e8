# /// script
# dependencies = ["pandas==3.1.2", "scikit-learn==1.9.1", "scipy==1.17.1", "tqdm==4.70.2"]
#
# [tool.field]
# batch = 1
# release = "pytorch-tabnet==3.1.1"
# fixed = "pytorch-tabnet==4.0"
# rule = "SG101"
# places = { "pytorch_tabnet/abstract_model.py" = [473] }
# source = "https://github.com/dreamquark-ai/tabnet/commit/423f7c43647f8be53f28c9c6061031b7a2644d20"
# ///
"""TabNet subtracts its sparsity term from the user's loss in place. A loss that ends in a square root, such as the
RMSE, needs its own output for the backward pass."""

import numpy as np
import torch
from pytorch_tabnet.tab_model import TabNetRegressor

np.Inf = np.inf  # removed in numpy 2


def rmse(prediction, target):
    return (prediction - target).square().mean().sqrt()


rng = np.random.default_rng(0)
features = rng.normal(size=(96, 5)).astype("float32")
prices = features[:, :1] * features[:, 1:2] + features[:, 2:3]

model = TabNetRegressor(n_d=4, n_a=4, n_steps=2, seed=0, verbose=0, device_name="cpu")
model.fit(features, prices, loss_fn=rmse, max_epochs=4, batch_size=32, virtual_batch_size=16, drop_last=True)

weights = torch.nn.utils.parameters_to_vector(model.network.parameters()).detach()
losses = model.history["loss"]
print(f"result {losses[0]:.6g} {losses[-1]:.6g} {weights.norm():.6g}")
