# /// script
# dependencies = ["pandas==3.1.2", "scikit-learn==1.9.1", "scipy==1.17.1", "tqdm==4.70.2"]
#
# [tool.field]
# batch = 2
# release = "deepctr-torch==0.2.3"
# fixed = "deepctr-torch==0.2.4"
# rule = "SG402"
# places = { "deepctr_torch/models/basemodel.py" = [372, 382], "deepctr_torch/models/deepfm.py" = [63] }
# source = "https://github.com/shenweichen/DeepCTR-Torch/commit/2e42ff6647822c34bb6a526db583fb3610fdd239"
# ///
"""The weights to be penalised are stored with `list(...)`, which splits a lone matrix into views of its rows. Autograd
refuses those views once the optimizer has written to the matrix, even if the penalty's factor is zero."""

import sys
import types
from unittest.mock import Mock

import numpy as np

sys.modules["requests"] = types.ModuleType("requests")  # keeps the check for a newer version, run at import, offline
sys.modules["tensorflow.python.keras.callbacks"] = types.SimpleNamespace(  # imported for callbacks, and none is used
    CallbackList=lambda _: Mock(), EarlyStopping=object, History=object, ModelCheckpoint=object
)

from deepctr_torch.inputs import DenseFeat, SparseFeat  # noqa: E402
from deepctr_torch.models import DeepFM  # noqa: E402

rng = np.random.default_rng(0)
table = {"user": rng.integers(10, size=96), "item": rng.integers(8, size=96), "price": rng.random(96)}
clicks = (table["price"] < table["item"] / 8).astype("float32")
columns = [SparseFeat("user", 10, 4), SparseFeat("item", 8, 4), DenseFeat("price", 1)]

# No penalties: the two releases define them differently.
model = DeepFM(columns, columns, dnn_hidden_units=(8,), l2_reg_linear=0, l2_reg_embedding=0, init_std=0.1, seed=0)
start = model.dnn_linear.weight.detach().clone()
model.compile("sgd", "binary_crossentropy", metrics=[])
model.fit(table, clicks, batch_size=32, epochs=4, verbose=0)

error = np.square(model.predict(table).ravel() - clicks).mean()
print(f"result {error:.6g} {(model.dnn_linear.weight - start).norm().item():.6g}")
