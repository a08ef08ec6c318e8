# /// script
# dependencies = ["skorch==1.4.0"]
#
# [tool.field]
# batch = 2
# ///
"""Trains a skorch classifier inside a scikit-learn pipeline, with clipping, a schedule and early stopping."""

import numpy as np
import torch
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetClassifier
from skorch.callbacks import EarlyStopping, GradientNormClipping, LRScheduler
from torch import nn


class Classifier(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(12, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 3))

    def forward(self, x):
        return self.layers(x).softmax(dim=-1)  # the default criterion of NeuralNetClassifier takes probabilities


torch.manual_seed(0)
features, labels = make_classification(300, 12, n_informative=6, n_classes=3, random_state=0)
features = features.astype(np.float32)
net = NeuralNetClassifier(
    Classifier,
    module__width=32,
    optimizer=torch.optim.Adam,
    lr=1e-2,
    max_epochs=5,
    batch_size=32,
    iterator_train__shuffle=True,
    verbose=0,
    callbacks=[GradientNormClipping(1.0), LRScheduler("CosineAnnealingLR", T_max=5), EarlyStopping(patience=3)],
)
pipeline = make_pipeline(StandardScaler(), net).fit(features[:240], labels[:240])
held_out = log_loss(labels[240:], pipeline.predict_proba(features[240:]))
print(f"result {net.history[-1, 'valid_loss']:.6g} {held_out:.6g}")
