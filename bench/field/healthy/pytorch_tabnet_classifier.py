# /// script
# dependencies = ["pandas==3.1.2", "pytorch-tabnet==4.1.0"]
#
# [tool.field]
# batch = 2
# ///
"""Trains a TabNet classifier on a table with numeric and categorical columns, with a validation set and a schedule."""

import numpy as np
import torch
from pytorch_tabnet.tab_model import TabNetClassifier
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss

torch.manual_seed(0)
numeric, labels = make_classification(512, 8, n_informative=5, random_state=0)
category = 2 * labels + np.random.default_rng(0).integers(3, size=512)
table = np.column_stack([category, numeric]).astype(np.float32)

model = TabNetClassifier(
    n_d=8,
    n_a=8,
    n_steps=3,
    cat_idxs=[0],
    cat_dims=[5],
    cat_emb_dim=2,
    mask_type="entmax",
    optimizer_params={"lr": 2e-2},
    scheduler_fn=torch.optim.lr_scheduler.StepLR,
    scheduler_params={"step_size": 2, "gamma": 0.9},
    seed=0,
    verbose=0,
    device_name="cpu",
)
model.fit(
    table[:384],
    labels[:384],
    eval_set=[(table[384:], labels[384:])],
    eval_metric=["logloss"],
    max_epochs=4,
    patience=3,
    batch_size=64,
    virtual_batch_size=32,
)
held_out = log_loss(labels[384:], model.predict_proba(table[384:]))
print(f"result {held_out:.6g} {model.feature_importances_.max():.6g}")
