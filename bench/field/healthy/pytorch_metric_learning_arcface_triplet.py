# /// script
# dependencies = ["pytorch-metric-learning==2.9.0"]
#
# [tool.field]
# batch = 1
# ///
"""Trains an embedding with an ArcFace loss, which has its own optimizer, and a triplet loss on mined triplets."""

import numpy as np
import torch
from pytorch_metric_learning import losses, miners, samplers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
np.random.seed(0)
labels = torch.arange(8).repeat(40)
features = torch.randn(8, 20)[labels] + torch.randn(320, 20)
sampler = samplers.MPerClassSampler(labels[:256], m=4, batch_size=32, length_before_new_iter=256)
loader = DataLoader(TensorDataset(features[:256], labels[:256]), batch_size=32, sampler=sampler)

model = nn.Sequential(nn.Linear(20, 48), nn.ReLU(), nn.Linear(48, 12))
arcface = losses.ArcFaceLoss(num_classes=8, embedding_size=12, scale=16)
triplet = losses.TripletMarginLoss(margin=0.2)
miner = miners.TripletMarginMiner(margin=0.2, type_of_triplets="semihard")
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
class_optimizer = torch.optim.Adam(arcface.parameters(), lr=1e-2)

for _ in range(2):
    for x, y in loader:
        optimizer.zero_grad()
        class_optimizer.zero_grad()
        embeddings = model(x)
        loss = arcface(embeddings, y) + triplet(embeddings, y, miner(embeddings, y))
        loss.backward()
        optimizer.step()
        class_optimizer.step()

with torch.no_grad():
    embeddings = model(features[256:])
    print(f"result {arcface(embeddings, labels[256:]):.6g} {triplet(embeddings, labels[256:]):.6g}")
