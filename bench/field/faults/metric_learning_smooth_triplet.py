# /// script
# dependencies = ["scipy==1.17.1"]
#
# [tool.field]
# batch = 3
# release = "pytorch-metric-learning==0.9.98"
# fixed = "pytorch-metric-learning==0.9.99"
# rule = "SG603"
# places = { "pytorch_metric_learning/losses/triplet_margin_loss.py" = [47, 49, 51] }
# source = "https://github.com/KevinMusgrave/pytorch-metric-learning/commit/b8e93560d8338fa62dedc1bc8e80226c5684fdf1"
# ///
"""The smooth triplet loss is written as log(1 + exp(x)). With squared distances between embeddings that are not
normalized, a badly ordered triplet overflows it."""

import torch
from pytorch_metric_learning.distances import LpDistance
from pytorch_metric_learning.losses import TripletMarginLoss
from pytorch_metric_learning.reducers import MeanReducer

torch.manual_seed(0)
labels = torch.arange(24) % 4
features = 4 * torch.randn(4, 12)[labels] + 8 * torch.randn(24, 12)
model = torch.nn.Linear(12, 6)
start = model.weight.detach().clone()
# The older release ignores the margin in the smooth loss.
criterion = TripletMarginLoss(
    margin=0.0, smooth_loss=True, distance=LpDistance(normalize_embeddings=False, power=2), reducer=MeanReducer()
)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

for _ in range(12):
    loss = criterion(model(features), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"result {loss.item():.6g} {(model.weight - start).norm().item():.6g}")
