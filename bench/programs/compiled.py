"""A convolutional model that Inductor compiles, whose input is overwritten before the backward."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"

torch.manual_seed(0)
net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.GELU(), nn.Conv2d(16, 3, 3, padding=1))
model = torch.compile(net.to(device))
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
images = torch.randn(8, 3, 32, 32, device=device)
for _ in range(6):
    loss = model(images).square().mean()
    images.normal_()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
