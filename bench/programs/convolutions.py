"""A correct convolutional network that draws all its random numbers on the CPU, so that any device trains the same."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"

torch.manual_seed(0)
layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.GELU(), nn.Flatten()]
model = nn.Sequential(*layers, nn.Linear(16 * 12 * 12, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for images, labels in zip(torch.randn(20, 32, 3, 16, 16), torch.randint(10, (20, 32)), strict=True):
    loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
