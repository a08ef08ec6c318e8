# /// script
# dependencies = ["pandas==3.1.2", "scikit-learn==1.9.1", "scipy==1.17.1", "tqdm==4.70.2"]
#
# [tool.field]
# batch = 1
# release = "deepctr-torch==0.2.1"
# fixed = "deepctr-torch==0.2.2"
# rule = "SG202"
# places = { "deepctr_torch/models/basemodel.py" = [220, 224, 360, 362, 365] }
# source = "https://github.com/shenweichen/DeepCTR-Torch/commit/6f1589f9fcac48e68ce4f360788a646bd092704d"
# ///
"""The weight penalty is computed once, when the model is built, and its graph is retained for every batch. From the
second batch on, that graph holds weights that the optimizer has changed."""

import sys
import types

import numpy as np
import torch

sys.modules["requests"] = types.ModuleType("requests")  # keeps the check for a newer version, run at import, offline

from deepctr_torch.inputs import DenseFeat, SparseFeat  # noqa: E402
from deepctr_torch.models import DeepFM  # noqa: E402

rng = np.random.default_rng(0)
table = {"user": rng.integers(10, size=96), "item": rng.integers(8, size=96), "price": rng.random(96)}
clicks = ((table["user"] + table["item"]) % 3 == 0).astype("float32")
columns = [SparseFeat("user", 10, 4), SparseFeat("item", 8, 4), DenseFeat("price", 1)]

torch.manual_seed(0)
model = DeepFM(columns, columns, dnn_hidden_units=(), l2_reg_embedding=0.5, l2_reg_linear=0.5, init_std=0.1, seed=0)
start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
model.compile("sgd", "binary_crossentropy", metrics=[])
model.fit(table, clicks, batch_size=32, epochs=4, verbose=0)

error = np.square(model.predict(table).ravel() - clicks).mean()
moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
print(f"result {error:.6g} {moved.norm():.6g}")
