# /// script
# dependencies = ["opacus==1.6.0"]
#
# [tool.field]
# batch = 1
# ///
"""Trains a convolutional classifier with differentially private SGD, with large batches split to save memory."""

import torch
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
labels = torch.randint(3, (576,))
images = torch.randn(3, 1, 8, 8)[labels] + torch.randn(576, 1, 8, 8)
model = nn.Sequential(
    nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(72, 3)
)
criterion = nn.CrossEntropyLoss()

engine = PrivacyEngine(accountant="rdp")
model, optimizer, loader = engine.make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5),
    data_loader=DataLoader(TensorDataset(images[:512], labels[:512]), batch_size=64),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
)
for _ in range(3):
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=40, optimizer=optimizer) as pieces:
        for x, y in pieces:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()

model.eval()
with torch.no_grad():
    print(f"result {criterion(model(images[512:]), labels[512:]):.6g} {engine.get_epsilon(1e-5):.6g}")
